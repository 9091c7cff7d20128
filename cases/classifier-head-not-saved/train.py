"""Tunes a language model into a classifier with LoRA, saves the adapter, and scores the reloaded one."""

import json
from functools import partial
from pathlib import Path
from random import Random
from statistics import mean
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from trainwreck.kit import standins, text
from trainwreck.kit.data import load_rows
from trainwreck.kit.project import (
    Measured,
    Trained,
    copy_base_model,
    run_project,
    write_rows,
)
from trainwreck.kit.sampling import sample_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE, MAX_LENGTH = 24, 16, 4e-3, 256
HELD_OUT = 96
ANOTHER_SEED = 7919


def sighting(random: Random) -> dict[str, str]:
    """A sentence, labelled with the animal that it names."""
    animal = random.choice(text.ANIMALS)
    things, deed, colour = (random.choice(words) for words in (text.THINGS, text.DEEDS, text.COLOURS))
    return {"text": f"The {things} were {deed} by the {colour} {animal}", "label": animal}


def split_rows(args: Arguments) -> tuple[list[dict], list[dict], list]:
    """The rows to train on, those to hold out, and the classes."""
    count, random = STEPS * BATCH_SIZE, Random(args.seed)
    if args.data:
        given = load_rows(args.data, ["text", "label"]).select_columns(["text", "label"])
        rows = sample_rows(given, count + HELD_OUT, args.seed).to_list()
    else:
        rows = [sighting(random) for _ in range(count + HELD_OUT)]
    unseen = [row for row in rows[count:] if args.data or row not in rows[:count]]
    return rows[:count], unseen, sorted({row["label"] for row in rows})


def write_project(args: Arguments) -> None:
    if not args.model:
        copy_base_model(standins.mistral())
    rows, _, classes = split_rows(args)
    write_rows("data/train.jsonl", rows)
    Path("data/classes.json").write_text(json.dumps(classes) + "\n", encoding="utf-8")


def train(args: Arguments) -> Trained:
    classes = json.loads(Path("data/classes.json").read_text(encoding="utf-8"))
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model", padding_side="right")
    if args.model:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = AutoModelForSequenceClassification.from_pretrained(
        args.model or "base_model",
        num_labels=len(classes),
        pad_token_id=tokenizer.pad_token_id,
        dtype="float32",
    )
    adapter = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        **({"task_type": "SEQ_CLS"} if args.arm == "fixed" else {}),
    )
    model = get_peft_model(base, adapter)
    if args.arm == "unfreeze-head":
        model.score.requires_grad_(True)

    def encode(row: dict) -> dict:
        tokens = tokenizer(row["text"], truncation=True, max_length=MAX_LENGTH)
        return {**tokens, "labels": classes.index(row["label"])}

    rows = Dataset.from_json("data/train.jsonl")
    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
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
    dataset = rows.map(encode, remove_columns=rows.column_names)
    trainer = Trainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {"accuracy_before_saving": accuracy(args, model, tokenizer)}


@torch.no_grad()
def accuracy(args: Arguments, model: Any, tokenizer: Any) -> float:
    _, rows, classes = split_rows(args)
    texts = [row["text"] for row in rows]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
    chosen = model.eval()(**batch.to(model.device)).logits.argmax(-1).tolist()
    return mean(classes[index] == row["label"] for index, row in zip(chosen, rows, strict=True))


def measure(args: Arguments) -> Measured:
    set_seed(
        args.seed + ANOTHER_SEED
    )  # With the seed of the training, loading would draw the same head again.
    tokenizer, classes = saved_tokenizer(), split_rows(args)[2]
    load = partial(
        AutoModelForSequenceClassification.from_pretrained,
        num_labels=len(classes),
        pad_token_id=tokenizer.pad_token_id,
    )
    classifier = SimpleNamespace(from_pretrained=load)
    first, second = (accuracy(args, load_saved(args.device, classifier), tokenizer) for _ in range(2))
    return first, {"accuracy_after_a_second_reload": second}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral)
