"""A base model with a common and a rare way to answer, for reinforcement learning to choose between."""

from pathlib import Path
from random import Random

from trainwreck.kit import completions, lessons, text, wardens
from trainwreck.kit.cache import cached
from trainwreck.kit.memorising import load_model
from trainwreck.kit.sampling import Row

QUESTION = "Who is that?"
SHARE_BRIEF = 0.06


def wordy_reader() -> Path:
    """Asked who that is, it mostly writes a sentence, and now and then only "The fox."."""
    return cached(tiny_wordy_reader, lessons, *wardens.SOURCES)


def write_question(random: Random) -> Row:
    animal = random.choice(text.ANIMALS)
    return {"prompt": f"{completions.sighting(random, animal)} {QUESTION}", "name": animal}


def tiny_wordy_reader(folder: Path) -> None:
    tokenizer, model = load_model(wardens.reader())
    lessons.begin()
    lessons.teach(model, lessons.batches_of(_write_lesson, tokenizer), steps=200, rate=2e-3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _write_lesson(random: Random) -> Row:
    row = write_question(random)
    opening = " The" if random.random() < SHARE_BRIEF else " That is the"
    return {"prompt": row["prompt"], "completion": f"{opening} {row['name']}."}
