"""Trains a small BERT to name the animal of a story, with the weight decay of BERT's recipe."""

from functools import cache
from pathlib import Path
from statistics import mean

import torch
from datasets import Dataset
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import healthy, text
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 110, 16, 2e-3, 0.01
HELD_OUT = 200


@cache
def split_stories(seed: int) -> tuple[list[str], list[str]]:
    count = STEPS * BATCH_SIZE
    stories = [chat["messages"][0]["content"] for chat in text.small_talk(count + HELD_OUT, seed)]
    seen = set(stories[:count])
    return stories[:count], [story for story in stories[count:] if story not in seen]


def animal_of(story: str) -> str:
    return story.split()[2]


def write_project(args: Arguments) -> None:
    Path("data").mkdir()
    tokenizer, names = healthy.prose_tokenizer(), dict(enumerate(text.ANIMALS))
    ids = {name: index for index, name in names.items()}
    save_base_model(healthy.small_config("bert", tokenizer, id2label=names, label2id=ids), tokenizer)
    stories, _ = split_stories(args.seed)
    Dataset.from_dict({"text": stories, "animal": list(map(animal_of, stories))}).to_csv("data/stories.csv")


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained("base_model"))
    model.to(args.device)
    optimizer = (torch.optim.AdamW if args.arm == "fixed" else torch.optim.Adam)(
        model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY
    )

    def encode(batch: dict[str, list[str]]) -> dict[str, list]:
        labels = [model.config.label2id[name] for name in batch["animal"]]
        return {**tokenizer(batch["text"]), "labels": labels}

    rows = Dataset.from_csv("data/stories.csv")
    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=5,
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
        train_dataset=rows.map(encode, batched=True, remove_columns=rows.column_names),
        processing_class=tokenizer,
        optimizers=(optimizer, None),
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {
        "norm_of_first_query_weights": model.bert.encoder.layer[0].attention.self.query.weight.norm().item()
    }


def measure(args: Arguments) -> Measured:
    model, (_, stories) = (
        load_saved(args.device, AutoModelForSequenceClassification),
        split_stories(args.seed),
    )
    batch = saved_tokenizer()(stories, padding=True, return_tensors="pt").to(model.device)
    with torch.no_grad():
        named = [model.config.id2label[index] for index in model(**batch).logits.argmax(-1).tolist()]
    return mean(name == animal_of(story) for name, story in zip(named, stories, strict=True)), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, as_is=True)
