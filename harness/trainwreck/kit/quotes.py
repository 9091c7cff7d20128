"""A task that an adapter learns in a few steps: follow a quote with a line that names its author."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from transformers import DataCollatorForSeq2Seq

from trainwreck.kit import text
from trainwreck.kit.data import load_rows
from trainwreck.kit.labels import labelled
from trainwreck.kit.measure import continuations
from trainwreck.kit.sampling import sample_rows
from trainwreck.kit.script import Arguments

HELD_OUT = 24
_AUTHOR_LINE = re.compile(r"\nAuthor: \w")


@dataclass(frozen=True)
class QuoteTask:
    tokenizer: Any
    train: Dataset
    held_out: Dataset
    prompts: list[str]

    def share_with_author(self, model: Any) -> float:
        answers = continuations(model, self.tokenizer, self.prompts, new_tokens=6)
        return sum(bool(_AUTHOR_LINE.match(answer)) for answer in answers) / len(answers)

    @torch.no_grad()
    def held_out_loss(self, model: Any) -> float:
        batch = DataCollatorForSeq2Seq(self.tokenizer)(self.held_out.to_list()).to(model.device)
        return model.eval()(**batch).loss.item()


def quote_task(args: Arguments, tokenizer: Any, count: int) -> QuoteTask:
    """`count` quotes to train on, and some more to hold out. `--data` has the columns `quote` and `author`."""
    if args.data:
        rows = sample_rows(load_rows(args.data, ["quote", "author"]), count + HELD_OUT, args.seed).to_list()
    else:
        rows = text.quotes(count + HELD_OUT, args.seed)
    prompts = [f"Quote: {row['quote']}" for row in rows]
    texts = [f"{prompt}\nAuthor: {row['author']}" for prompt, row in zip(prompts, rows, strict=True)]
    ids = [[*sequence, tokenizer.eos_token_id] for sequence in tokenizer(texts)["input_ids"]]
    return QuoteTask(tokenizer, labelled(ids[:count]), labelled(ids[count:]), prompts[count:])
