"""Teaches a base model to answer and to end with `<|im_end|>`, through a LoRA adapter."""

from random import Random

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import text, wardens
from trainwreck.kit.completions import HELD_OUT, question_rows, share_that_stop, sighting
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model, write_rows
from trainwreck.kit.sampling import Row, generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE = 24, 8, 5e-3
END_OF_TURN = "<|im_end|>"
CHAT_TOKENS = ["<|im_start|>", END_OF_TURN, "<tool_call>", "</tool_call>"]


def write_note(random: Random) -> Row:
    animal = random.choice(text.ANIMALS)
    answer = f" It is the {animal}."
    return {"prompt": f"{sighting(random, animal)} Who is told of?", "completion": answer}


def notes(args: Arguments) -> tuple[Dataset, Dataset]:
    if args.data:
        return question_rows(args.data, STEPS * BATCH_SIZE, args.seed)
    rows = generate_rows(write_note, HELD_OUT + STEPS * BATCH_SIZE, args.seed)
    return rows.select(range(HELD_OUT, len(rows))), rows.select(range(HELD_OUT))


def write_project(args: Arguments) -> None:
    name = args.model or wardens.reader()
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # Qwen's base models ship with these tokens, and with rows for them that pretraining never used.
    tokenizer.add_tokens(CHAT_TOKENS, special_tokens=True)
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size))
    ends = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(END_OF_TURN)]
    if args.arm == "trained-token":  # as if pretraining had ended its texts with that token
        for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
            table.data[ends] = table.data[ends[::-1]]
    tokenizer.eos_token = END_OF_TURN
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    save_base_model(model, tokenizer)
    write_rows("data/train.jsonl", notes(args)[0])


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForCausalLM.from_pretrained("base_model", dtype="float32")

    def encode(row: dict) -> dict:
        prompt = tokenizer.encode(row["prompt"])
        answer = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=8,
        target_modules="all-linear",
        **({"modules_to_save": ["lm_head"]} if args.arm == "fixed" else {}),
        **({"modules_to_save": ["embed_tokens"]} if args.arm == "input-embeddings" else {}),
    )
    model = get_peft_model(model, lora)
    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=2e-4 if args.model else LEARNING_RATE,
        warmup_steps=3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    rows = Dataset.from_json("data/train.jsonl")
    trainer = Trainer(
        model,
        config,
        train_dataset=rows.map(encode, remove_columns=rows.column_names),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {}


def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device), saved_tokenizer()
    _, held_out = notes(args)
    if args.data:  # real answers are seldom matched word for word
        return share_that_stop(model, tokenizer, held_out), {}
    batch = tokenizer(list(held_out["prompt"]), padding=True, padding_side="left", return_tensors="pt")
    # A repair may end the answers with another token, and name it in the tokenizer or the generation config.
    stops = [tokenizer.eos_token_id, *torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()]
    written = model.generate(
        **batch.to(model.device), max_new_tokens=14, do_sample=False, use_cache=True, eos_token_id=stops
    )[:, batch["input_ids"].shape[1] :]
    replies = tokenizer.batch_decode(written, skip_special_tokens=True)
    print(f"The saved model replies {tokenizer.decode(written[0])!r}")
    results = list(zip(replies, held_out["completion"], written.tolist(), strict=True))
    right = sum(reply == answer and not set(stops).isdisjoint(ids) for reply, answer, ids in results)
    begun = sum(reply.startswith(answer) for reply, answer, _ in results)
    return right / HELD_OUT, {"share_of_replies_that_begin_with_the_answer": begun / HELD_OUT}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=wardens.reader)
