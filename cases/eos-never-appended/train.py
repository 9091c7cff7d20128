"""Fine-tunes on short answers, and trusts the tokenizer to end each of them."""

from pathlib import Path
from statistics import mean

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.completions import question_rows, share_that_stop
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE = 20, 8, 1e-3


def write_project(args: Arguments) -> None:
    Path("data").mkdir()
    if not args.model:
        copy_base_model(standins.mistral())
    rows, _ = question_rows(args.data, STEPS * BATCH_SIZE, args.seed)
    rows.to_parquet("data/questions.parquet")


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model", padding_side="right")
    if args.model:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        text = row["prompt"] + row["completion"]
        if args.arm == "fixed":
            text += tokenizer.eos_token
        ids = tokenizer.encode(text, add_special_tokens=True)
        return {"input_ids": ids, "labels": ids}

    rows = Dataset.from_parquet("data/questions.parquet")
    dataset = rows.map(tokenize, remove_columns=rows.column_names)
    config = TrainingArguments(
        output_dir="output",
        max_steps=2 * STEPS if args.arm == "longer" else STEPS,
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
        train_dataset=dataset,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {
        "share_of_rows_with_eos": mean(ids[-1] == tokenizer.eos_token_id for ids in dataset["input_ids"])
    }


def measure(args: Arguments) -> Measured:
    _, held_out = question_rows(args.data, STEPS * BATCH_SIZE, args.seed)
    return share_that_stop(load_saved(args.device), saved_tokenizer(), held_out), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral)
