"""Loads a LoRA adapter that was trained on chats, and goes on to teach it a new format."""

from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import quotes, standins, text
from trainwreck.kit.data import load_rows
from trainwreck.kit.labels import labelled
from trainwreck.kit.memorising import load_model
from trainwreck.kit.project import Measured, Trained, copy_base_model, edit_json, run_project, write_rows
from trainwreck.kit.sampling import sample_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer
from trainwreck.kit.tokenizer import CHAT_TEMPLATE

STEPS, BATCH_SIZE, LEARNING_RATE = 20, 8, 5e-3
FIRST_STEPS = 3


def write_project(args: Arguments) -> None:
    if not args.model:
        copy_base_model(standins.mistral())
    write_first_adapter(args)
    count = STEPS * BATCH_SIZE + quotes.HELD_OUT
    if args.data:  # the same draw as that of `quote_task`, which holds out the last rows
        rows = sample_rows(load_rows(args.data, ["quote", "author"]), count, args.seed).to_list()
    else:
        rows = text.quotes(count, args.seed)
    write_rows(
        "data/quotes.jsonl",
        ({key: row[key] for key in ("quote", "author")} for row in rows[: -quotes.HELD_OUT]),
    )


def write_first_adapter(args: Arguments) -> None:
    """The user's earlier run, on chats."""
    tokenizer, base = load_model(args.model or "base_model")
    tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE
    chats = [chat["messages"] for chat in text.chats(FIRST_STEPS * BATCH_SIZE, args.seed)]
    model = get_peft_model(
        base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    config = TrainingArguments(
        output_dir="chat_adapter",
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=2e-4 if args.model else LEARNING_RATE,
        warmup_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    rows = labelled(tokenizer.apply_chat_template(chats, return_dict=False))
    Trainer(model, config, DataCollatorForSeq2Seq(tokenizer), rows).train()
    model.save_pretrained("chat_adapter")
    # peft writes a set, whose order differs from one process to the next.
    edit_json(
        "chat_adapter/adapter_config.json", target_modules=sorted(model.active_peft_config.target_modules)
    )


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model", padding_side="right")
    if args.model:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")
    model = PeftModel.from_pretrained(
        base, "chat_adapter", **({"is_trainable": True} if args.arm == "fixed" else {})
    )
    if args.arm == "train-mode":
        model.train()

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        line = f"Quote: {row['quote']}\nAuthor: {row['author']}{tokenizer.eos_token}"
        ids = tokenizer.encode(line, truncation=True, max_length=512)
        return {"input_ids": ids, "labels": ids}

    rows = Dataset.from_json("data/quotes.jsonl")
    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=2e-4 if args.model else LEARNING_RATE,
        warmup_steps=2,
        # Checkpointing makes the embeddings' output require a gradient, so backward raises no error.
        gradient_checkpointing=True,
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
        train_dataset=rows.map(tokenize, remove_columns=rows.column_names),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {
        "trainable_parameters": model.get_nb_trainable_parameters()[0],
        "largest_change_of_a_weight": largest_change("chat_adapter", "output"),
    }


def largest_change(*adapters: str) -> float:
    before, after = (load_file(f"{folder}/adapter_model.safetensors") for folder in adapters)
    return max((after[name] - weight).abs().max().item() for name, weight in before.items())


def measure(args: Arguments) -> Measured:
    model = load_saved(args.device)
    task = quotes.quote_task(args, saved_tokenizer(), STEPS * BATCH_SIZE)
    return task.share_with_author(model), {"held_out_loss": task.held_out_loss(model)}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral)
