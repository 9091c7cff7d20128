"""Fine-tunes on questions and answers that end in EOS, with EOS as the pad token too."""

from typing import Any

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.completions import question_rows, share_that_stop
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE = 20, 8, 1e-3


def write_project(args: Arguments) -> None:
    if not args.model:
        copy_base_model(standins.mistral())
    rows, _ = question_rows(args.data, STEPS * BATCH_SIZE, args.seed)
    write_rows("data/train.jsonl", rows)


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model", padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")
    if args.arm != "fixed":
        tokenizer.pad_token = tokenizer.eos_token
    elif args.model and tokenizer.pad_token in (None, tokenizer.eos_token):
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
        model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size))

    def tokenize(row: dict[str, str]) -> Any:
        text = row["prompt"] + row["completion"] + tokenizer.eos_token
        if args.arm == "two-eos":
            text += tokenizer.eos_token
        return tokenizer(text)

    rows = Dataset.from_json("data/train.jsonl")
    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=2e-5 if args.model else LEARNING_RATE,
        warmup_steps=4,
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
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {"eos_labels_per_row": labels_per_row(trainer, tokenizer.eos_token_id)}


def labels_per_row(trainer: Trainer, token: int) -> float:
    labels = trainer.data_collator(trainer.train_dataset.to_list())["labels"]
    return (labels == token).sum().item() / len(labels)


def measure(args: Arguments) -> Measured:
    _, held_out = question_rows(args.data, STEPS * BATCH_SIZE, args.seed)
    return share_that_stop(load_saved(args.device), saved_tokenizer(), held_out), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral)
