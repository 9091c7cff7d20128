"""Counts the labels that rows bring to a collator, to tell later whether the collator kept them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from trainwreck.run.records.batch import GivenLabels
from trainwreck.run.tokens import IGNORED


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


class CountingCollator:
    """Stands in for the collator of one DataLoader iterator, for its first few batches."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate
        self.calls = 0
        self.latest: GivenLabels | None = None

    def __call__(self, rows: Any) -> Any:
        self.calls, self.latest = self.calls + 1, None
        with suppress(Exception):  # rows can hold anything, and are the collator's to refuse
            self.latest = given_labels(rows)
        return self.collate(rows)
