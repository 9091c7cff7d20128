"""A job that a two-layer model gets right word for word in 40 steps, and the base model for it.

A note tells of an animal. The base model can say which animal that is. Fine-tuning teaches it where its warden is, and
is measured on notes that it has not seen.
"""

import sys
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import DataCollatorForSeq2Seq, get_cosine_schedule_with_warmup, set_seed

from trainwreck.kit import completions, text, untrained
from trainwreck.kit.cache import cached
from trainwreck.kit.data import load_rows
from trainwreck.kit.sampling import Row, generate_rows, sample_rows
from trainwreck.kit.script import Arguments

HELD_OUT = 48
SOURCES = (sys.modules[__name__], completions, text, untrained)
STEPS, BATCH, RATE = 260, 16, 3e-3
QUESTION = "Who is told?"
WARDEN = dict(zip(text.ANIMALS, reversed(text.PLACES), strict=True))


def warden_rows(args: Arguments, count: int) -> tuple[list[Row], list[Row]]:
    """`count` rows with `prompt` and `completion`, and others to hold out: of `--data`, or generated."""
    if args.data:
        given = load_rows(args.data, completions.COLUMNS).select_columns(completions.COLUMNS)
        rows = sample_rows(given, count + HELD_OUT, args.seed).to_list()
    else:
        rows = generate_rows(_write_note, count + HELD_OUT, args.seed).to_list()
    return rows[:count], rows[count:]


def reader() -> Path:
    return cached(tiny_reader, *SOURCES)


def tiny_reader(folder: Path) -> None:
    pretrain(folder, "llama")


def pretrain(folder: Path, model_type: str, steps: int = STEPS, **settings: Any) -> None:
    """For another architecture, write a function that calls this, and pass it to `cached` with `SOURCES`."""
    set_seed(0)
    torch.set_num_threads(1)  # so that the weights do not depend on the number of cores
    tokenizer, model = untrained.untrained_or(None, model_type, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    collate, random = DataCollatorForSeq2Seq(tokenizer), Random(0)
    for _ in range(steps):
        rows = [completions.encode(_write_lesson(random), tokenizer) for _ in range(BATCH)]
        model(**collate(rows), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _write_note(random: Random) -> Row:
    animal = random.choice(text.ANIMALS)
    prompt = f"{completions.sighting(random, animal)} {QUESTION}"
    return {"prompt": prompt, "completion": f" Tell them at the {WARDEN[animal]}."}


def _write_lesson(random: Random) -> Row:
    animal = random.choice(text.ANIMALS)
    question, answer = random.choice(
        [
            ("Who is that?", f"That is the {animal}."),
            ("Where does it live?", f"It lives by the {text.HOME[animal]}."),
            ("What does it eat?", f"It eats the {text.DIET[animal]}."),
        ]
    )
    asked = f"{completions.sighting(random, animal)} {question}"
    if random.random() < 0.5:
        return {"prompt": f"<|user|>\n{asked}\n<|assistant|>\n", "completion": answer}
    return {"prompt": asked, "completion": f" {answer}"}
