"""Labels for rows that are already tokenized."""

from collections.abc import Iterable

from datasets import Dataset

MAX_LENGTH = 512


def labelled(sequences: Iterable[list[int]]) -> Dataset:
    """Rows with the loss on every token."""
    ids = [sequence[:MAX_LENGTH] for sequence in sequences]
    return Dataset.from_dict({"input_ids": ids, "labels": ids})
