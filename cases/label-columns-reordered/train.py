"""Trains BERT to tag a note with each animal in it, from one CSV file for each site with a column for each tag."""

import csv
from pathlib import Path
from random import Random

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from trainwreck.kit import text
from trainwreck.kit.completions import sighting
from trainwreck.kit.fable_bert import save_untrained_bert
from trainwreck.kit.project import Measured, Trained, run_project
from trainwreck.kit.sampling import Row, generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE = 90, 16, 3e-3
NOTES, HELD_OUT = 640, 200
ANIMALS = ["badger", "fox", "heron", "otter", "owl"]
# The column that a site's file has at its end, if that is not the usual one.
MOVED = {"barn": None, "forest": "badger", "hill": None, "lake": "fox", "marsh": "badger", "river": None}


def write_note(random: Random) -> Row:
    seen, site = random.sample(ANIMALS, random.randint(1, 2)), random.choice(list(MOVED))
    note = " ".join([f"At the {site}.", *(sighting(random, animal) for animal in seen)])
    return {"site": site, "text": note} | {animal: str(int(animal in seen)) for animal in ANIMALS}


def notes(seed: int) -> list[Row]:
    """The first `HELD_OUT` are not trained on."""
    return generate_rows(write_note, HELD_OUT + NOTES, seed).to_list()


def write_project(args: Arguments) -> None:
    rows = notes(args.seed)
    save_untrained_bert([*text.ANIMALS, *(row["text"] for row in rows)])
    Path("data").mkdir()
    for site, moved in MOVED.items():
        columns = ANIMALS if args.arm == "one-order" else sorted(ANIMALS, key=lambda animal: animal == moved)
        with Path("data", f"{site}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["text", *columns], extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(row for row in rows[HELD_OUT:] if row["site"] == site)


def read_table(path: Path) -> list[list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    tables = [read_table(path) for path in sorted(Path("data").glob("*.csv"))]
    names = tables[0][0][1:]
    rows = []
    for table in tables:
        for note, *marks in table[1:]:
            if args.arm == "fixed":
                marks = [marks[table[0][1:].index(name)] for name in names]
            rows.append({**tokenizer(note, truncation=True), "labels": [float(mark) for mark in marks]})

    model = AutoModelForSequenceClassification.from_pretrained(
        "base_model",
        problem_type="multi_label_classification",
        id2label=dict(enumerate(names)),
        label2id={name: number for number, name in enumerate(names)},
    )
    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=2 * LEARNING_RATE if args.arm == "higher-rate" else LEARNING_RATE,
        warmup_steps=5,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(model, config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {}


def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device, AutoModelForSequenceClassification), saved_tokenizer()
    rows = notes(args.seed)[:HELD_OUT]
    batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**batch.to(model.device)).logits.tolist()
    found = [{model.config.id2label[i] for i, logit in enumerate(row) if logit > 0} for row in logits]
    truth = [{animal for animal in ANIMALS if row[animal] == "1"} for row in rows]
    return sum(one == other for one, other in zip(found, truth, strict=True)) / HELD_OUT, {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, as_is=True)
