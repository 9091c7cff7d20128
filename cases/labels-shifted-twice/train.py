"""Fine-tunes on questions and answers, with each label set to the token that comes next."""

from typing import Any

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.completions import question_rows
from trainwreck.kit.memorising import load_model
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer
from trainwreck.kit.text_loss import loss_per_word

STEPS, BATCH_SIZE, LEARNING_RATE = 20, 8, 1e-3


def write_project(args: Arguments) -> None:
    if not args.model:
        copy_base_model(standins.mistral())
    rows, _ = question_rows(args.data, STEPS * BATCH_SIZE, args.seed)
    write_rows("data/train.jsonl", rows)


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model", padding_side="right")
    if args.model:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        ids = tokenizer.encode(row["prompt"] + row["completion"] + tokenizer.eos_token)
        return (
            {"input_ids": ids, "labels": ids}
            if args.arm == "fixed"
            else {"input_ids": ids[:-1], "labels": ids[1:]}
        )

    rows = Dataset.from_json("data/train.jsonl")
    rate = 2e-5 if args.model else LEARNING_RATE
    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=rate / 3 if args.arm == "lower-rate" else rate,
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
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {
        "answer_loss_before": answer_loss(
            args, load_model(args.model or "base_model")[1].to(args.device), tokenizer
        )
    }


def answer_loss(args: Arguments, model: Any, tokenizer: Any) -> float:
    _, held_out = question_rows(args.data, STEPS * BATCH_SIZE, args.seed)
    return loss_per_word(model, tokenizer, list(held_out["completion"]), list(held_out["prompt"]))


def measure(args: Arguments) -> Measured:
    return answer_loss(args, load_saved(args.device), saved_tokenizer()), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral)
