"""Trains BERT to tag the animals in a sentence, from a file with one word and its tag on each line."""

import re
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import text
from trainwreck.kit.fable_bert import save_untrained_bert
from trainwreck.kit.project import Measured, Trained, run_project
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE = 50, 8, 5e-3
SENTENCES, HELD_OUT = 400, 100
TAGS = ["O", "B-ANIMAL"]

Sentence = list[tuple[str, str]]


def tagged_sentences(seed: int) -> list[Sentence]:
    """All different. The first `HELD_OUT` are not trained on."""
    said = {message["content"] for chat in text.chats(1000, seed) for message in chat["messages"]}
    lines = Random(seed).sample(sorted(said), HELD_OUT + SENTENCES)
    return [[(word, TAGS[word in text.ANIMALS]) for word in re.findall(r"\w+|\S", line)] for line in lines]


def write_project(args: Arguments) -> None:
    sentences = tagged_sentences(args.seed)
    save_untrained_bert(word for sentence in sentences for word, _ in sentence)
    separator = " " if args.arm == "spaces" else "\t"
    blocks = ["\n".join(map(separator.join, sentence)) for sentence in sentences[HELD_OUT:]]
    Path("data").mkdir()
    Path("data/train.txt").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def encode(sentence: Sentence, tokenizer: Any) -> dict[str, list[int]]:
    """The first token of each word carries its tag."""
    encoded = tokenizer([word for word, _ in sentence], is_split_into_words=True, truncation=True)
    words = encoded.word_ids()
    labels = [
        -100 if word is None or word == before else TAGS.index(sentence[word][1])
        for before, word in zip([None, *words[:-1]], words, strict=True)
    ]
    return {**encoded, "labels": labels}


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForTokenClassification.from_pretrained(
        "base_model", id2label=dict(enumerate(TAGS)), label2id={tag: i for i, tag in enumerate(TAGS)}
    )

    rows = []
    for block in Path("data/train.txt").read_text(encoding="utf-8").strip().split("\n\n"):
        lines = [line.split("\t" if args.arm == "fixed" else " ") for line in block.splitlines()]
        # A line with no tag counts as O, so that files with no labels can be read too.
        sentence = [(fields[0], fields[-1] if len(fields) > 1 else "O") for fields in lines]
        rows.append(encode(sentence, tokenizer))

    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE / 10 if args.arm == "lower-rate" else LEARNING_RATE,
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
        train_dataset=rows,
        data_collator=DataCollatorForTokenClassification(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {}


def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device, AutoModelForTokenClassification), saved_tokenizer()
    rows = [encode(sentence, tokenizer) for sentence in tagged_sentences(args.seed)[:HELD_OUT]]
    batch = DataCollatorForTokenClassification(tokenizer)(rows)
    labels = batch.pop("labels")
    with torch.no_grad():
        logits = model(**{name: values.to(model.device) for name, values in batch.items()}).logits
    animal = {tag: number for number, tag in model.config.id2label.items()}.get("B-ANIMAL", 1)
    found, truth = (logits.argmax(dim=2).cpu() == animal) & (labels != -100), labels == 1
    return float(2 * (found & truth).sum() / (found.sum() + truth.sum())), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, as_is=True)
