"""Fine-tunes a base model on chats in the ChatML layout, saves it, and lets the reloaded model reply."""

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.answering import conversations
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE, MAX_LENGTH = 20, 8, 3e-3, 512
HELD_OUT = 24
SHORTEST_REPLY = 3  # tokens
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_project(args: Arguments) -> None:
    name = args.model or standins.mistral()
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.add_tokens([TURN_START, TURN_END], special_tokens=True)
    tokenizer.chat_template = CHATML
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size), mean_resizing=False)
    if args.arm == "instruct-model":
        tokenizer.eos_token = TURN_END
        model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    save_base_model(model, tokenizer)
    chats, _ = conversations(args, STEPS * BATCH_SIZE, HELD_OUT)
    write_rows("data/train.jsonl", ({"messages": chat} for chat in chats))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForCausalLM.from_pretrained("base_model", dtype="float32")
    if args.arm == "fixed":
        tokenizer.eos_token = TURN_END  # Trainer copies it into the generation config

    def encode(row: dict) -> dict:
        ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)[:MAX_LENGTH]
        return {"input_ids": ids, "labels": ids}

    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=2e-5 if args.model else LEARNING_RATE,
        warmup_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        model,
        config,
        train_dataset=Dataset.from_json("data/train.jsonl").map(encode, remove_columns="messages"),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    if args.arm == "model-config":
        model.config.eos_token_id = tokenizer.convert_tokens_to_ids(TURN_END)
    trainer.save_model()
    return trainer.state.log_history, {}


def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device), saved_tokenizer()
    _, held_out = conversations(args, STEPS * BATCH_SIZE, HELD_OUT)
    tokenizer.padding_side = "left"
    batch = tokenizer.apply_chat_template(
        held_out, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    room = 256 if args.model else 24
    written = model.generate(**batch, max_new_tokens=room, do_sample=False, use_cache=True)
    replies = [
        [token for token in reply if token != tokenizer.pad_token_id]
        for reply in written[:, batch["input_ids"].shape[1] :].tolist()
    ]
    print(f"The reloaded model replies {tokenizer.decode(replies[0])!r}")

    # A repair may also end the turns with the token that generation stops on.
    ends = {tokenizer.convert_tokens_to_ids(TURN_END), tokenizer.eos_token_id}
    ended = [reply for reply in replies if ends & set(reply)]
    stopped = [reply for reply in ended if SHORTEST_REPLY < len(reply) < room and not ends & set(reply[:-2])]
    return len(stopped) / HELD_OUT, {"share_of_replies_with_the_end_of_turn_token": len(ended) / HELD_OUT}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral)
