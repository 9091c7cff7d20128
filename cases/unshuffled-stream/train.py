"""Trains on a stream that is joined from three sources: questions, quotes and stories."""

import math
from contextlib import chdir
from functools import cache
from pathlib import Path
from statistics import mean, median
from typing import Any

from datasets import Dataset, concatenate_datasets, interleave_datasets
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins, text
from trainwreck.kit.completions import question_rows
from trainwreck.kit.project import (
    Measured,
    Trained,
    copy_base_model,
    run_project,
    write_rows,
)
from trainwreck.kit.prose import prose_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer
from trainwreck.kit.text_loss import loss_per_word

STEPS, BATCH_SIZE, LEARNING_RATE, MAX_LENGTH = 36, 8, 2e-3, 256
HELD_OUT = 16
WINDOW = 5  # a step is compared with this many before it
STARTED_IN = Path.cwd()  # which the paths in --data are relative to


@cache
def read_sources(data: str | None, seed: int) -> dict[str, list[str]]:
    """By names that sort in their order. The last rows of each are held out."""
    if data and "," not in data:
        raise SystemExit("--data takes two or more sources here, separated by commas.")
    names = data.split(",") if data else []
    count = math.ceil(STEPS * BATCH_SIZE / (len(names) or 3)) + HELD_OUT
    if names:
        with chdir(STARTED_IN):
            return {
                f"source-{number:03}": list(prose_rows(name, count, seed)["text"])
                for number, name in enumerate(names)
            }
    return {
        "questions": [row["prompt"] + row["completion"] for row in question_rows(None, count, seed)[0]],
        "quotes": [f"Quote: {row['quote']}\nAuthor: {row['author']}" for row in text.quotes(count, seed)],
        "stories": [
            " ".join(turn["content"] for turn in chat["messages"]) for chat in text.small_talk(count, seed)
        ],
    }


def write_project(args: Arguments) -> None:
    if not args.model:
        copy_base_model(standins.mistral())
    for name, texts in read_sources(args.data, args.seed).items():
        write_rows(f"data/{name}.jsonl", ({"text": line} for line in texts[:-HELD_OUT]))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model", padding_side="right")
    if args.model:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")

    def tokenize(row: dict[str, str]) -> Any:
        return tokenizer(row["text"] + tokenizer.eos_token, truncation=True, max_length=MAX_LENGTH)

    sources = [Dataset.from_json(str(file)) for file in sorted(Path("data").glob("*.jsonl"))]
    streams = [rows.map(tokenize, remove_columns="text").to_iterable_dataset() for rows in sources]
    stream = interleave_datasets(streams) if args.arm == "fixed" else concatenate_datasets(streams)

    rate = 4e-5 if args.model else LEARNING_RATE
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
        train_dataset=stream,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {"largest_loss_jump": largest_jump(trainer.state.log_history)}


def largest_jump(log: list[dict[str, float]]) -> float:
    losses = [entry["loss"] for entry in log if "loss" in entry]
    return max(losses[i] / median(losses[i - WINDOW : i]) for i in range(WINDOW, len(losses)))


def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device), saved_tokenizer()
    sources = read_sources(args.data, args.seed).values()
    losses = [
        loss_per_word(model, tokenizer, [line[: 4 * MAX_LENGTH] for line in texts[-HELD_OUT:]])
        for texts in sources
    ]
    return mean(losses), {f"held_out_loss_of_source_{number}": loss for number, loss in enumerate(losses, 1)}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral)
