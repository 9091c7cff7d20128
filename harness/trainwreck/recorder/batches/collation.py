"""What rows bring to a collator, to tell later whether it kept their labels and their order."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainwreck.run.records.batch import GivenLabels
from trainwreck.run.tokens import IGNORED, Grid

MOST_ROWS = 256
FEWEST_LENGTHS, SPREAD = 6, 1.5  # in a batch that can show a sort
SORTED, UNRELATED = 0.9, 0.8  # correlations


def given_labels(rows: object) -> GivenLabels | None:
    """None unless every row has `input_ids`, and `labels` for tokens."""
    if not isinstance(rows, list) or not rows:
        return None
    tokens = own = masked = 0
    for row in rows:
        if not isinstance(row, Mapping) or "input_ids" not in row or "labels" not in row:
            return None
        ids, labels = _array(row["input_ids"]), _array(row["labels"])
        if ids.ndim != 1 or labels.ndim != 1:
            return None
        real = _array(row["attention_mask"]) != 0 if "attention_mask" in row else np.ones(len(ids), bool)
        tokens += int(real.sum())
        if len(labels) != len(ids):
            own += len(labels)
        elif not np.array_equal(labels[:-1], ids[1:]):  # shifted labels say no more than the inputs do
            own += int((labels != ids)[real].sum())
            masked += int((labels == IGNORED)[real].sum())
    return GivenLabels(len(rows), tokens, own, masked)


def _array(values: Any) -> Any:
    return np.array(values.tolist() if hasattr(values, "tolist") else values)


def _tokens_of(row: Any) -> Grid | None:
    given = (
        row.get("input_ids") if isinstance(row, Mapping) else row[0] if type(row) in (tuple, list) else row
    )
    if isinstance(given, torch.Tensor | np.ndarray):
        is_read = given.ndim == 1 and (isinstance(given, np.ndarray) or given.is_cpu)
    else:
        is_read = type(given) is list
    ids = _array(given) if is_read else np.zeros(0)
    return ids if ids.ndim == 1 and ids.size and ids.dtype.kind in "iu" else None


def _fields(row: Any) -> Iterable[Any]:
    return row.values() if isinstance(row, Mapping) else row if type(row) in (tuple, list) else ()


def _class_of(row: Any) -> int | None:
    return next((int(one) for one in _fields(row) if isinstance(one, int | np.integer)), None)


def _characters_of(row: Any) -> list[int] | None:
    """Of each text in it, and of all."""
    sizes = [len(one) for one in (row, *_fields(row)) if isinstance(one, str)]
    return [*sizes, sum(sizes)] if sizes else None


def _of_each(rows: list[Any], read: Callable[[Any], Any]) -> list[Any]:
    found = list(map(read, rows)) if rows and read(rows[0]) is not None else []
    return [] if any(one is None for one in found) else found


@dataclass
class GivenRows:
    labels: GivenLabels | None
    tokens: list[Grid]  # of every row, or of none
    classes: list[int]  # likewise
    characters: list[list[int]]

    @classmethod
    def of(cls, rows: Any) -> "GivenRows | None":
        with suppress(Exception):  # rows can hold anything, and are the collator's to refuse
            read = rows if isinstance(rows, list) and 1 < len(rows) <= MOST_ROWS else []
            return cls(
                given_labels(rows), *(_of_each(read, one) for one in (_tokens_of, _class_of, _characters_of))
            )
        return None

    def is_reordered_in(self, vectors: list[torch.Tensor]) -> bool:
        """For rows that the collator tokenizes itself: their classes come out in another order."""
        if not self.classes:
            return False
        # A collator may count them from 0.
        given = [one - min(self.classes) for one in self.classes]
        fitting = [one.tolist() for one in vectors if one.is_cpu and len(one) == len(given)]
        found = [[one - min(vector) for one in vector] for vector in fitting]
        return given not in found and sorted(given) in map(sorted, found)

    def is_sorted_in(self, sequences: Grid) -> bool:
        """For texts that the collator tokenizes itself: the sequences are as long as they are, but in order."""
        if len(self.characters) != len(sequences) or len(set(map(len, self.characters))) != 1:
            return False
        lengths = (sequences[:, 1:] != sequences[:, :-1]).sum(axis=1)  # padding repeats one token
        if len(set(lengths)) < FEWEST_LENGTHS or lengths.max() < SPREAD * lengths.min():
            return False
        given = [one for one in np.array(self.characters).T if len(set(one)) > 1]
        in_order = [np.sort(one)[::direction] for one in given for direction in (1, -1)]
        as_given, as_sorted = (
            max((np.corrcoef(one, lengths)[0, 1] for one in sizes), default=0) for sizes in (given, in_order)
        )
        return bool(as_given < UNRELATED and as_sorted > SORTED)

    def order_in(self, sequences: Grid) -> list[int] | None:
        """The row that each sequence is. None where the collator changed their tokens, or their number."""
        order: list[int] = []
        # The longest first, since one row may start another.
        left = sorted(range(len(self.tokens)), key=lambda row: -len(self.tokens[row]))
        for place, sequence in enumerate(sequences if len(sequences) == len(left) else ()):
            rows = (row for row in (place, *left) if row in left and _holds(sequence, self.tokens[row]))
            if (found := next(rows, None)) is None:
                return None
            order.append(found)
            left.remove(found)
        return order or None


def _holds(sequence: Grid, row: Grid) -> bool:
    """With padding on either side, or cut short."""
    size = min(len(sequence), len(row))
    return np.array_equal(sequence[:size], row[:size]) or np.array_equal(sequence[-size:], row[-size:])


class ReadingCollator:
    """Stands in for the collator of one DataLoader iterator, for as long as its rows are wanted."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate
        self.latest: GivenRows | None = None

    def __call__(self, rows: Any) -> Any:
        self.latest = GivenRows.of(rows)
        return self.collate(rows)
