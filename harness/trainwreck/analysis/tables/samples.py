"""The rows of `samples` and `tokens`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainwreck.analysis.tables.values import Row, column, scalar
from trainwreck.run.format import MEASURED, UNKNOWN
from trainwreck.run.measurements.evaluation import OtherBatch
from trainwreck.run.model import Run
from trainwreck.run.records.progress import TOKEN_LABELS
from trainwreck.run.samples import DamagedBatch, SampleColumns

_NO_WORDS = [repeat(None)] * 3  # for `text`, `target` and `prediction`
_CHUNK = 50_000  # samples at a time, to bound the memory


def sample_rows(run: Run, decoded: Collection[str]) -> Iterator[Row]:
    """Every sample of the batches that were kept, and of the other steps the figures that their events hold.

    Of `text`, `target` and `prediction`, only those in `decoded` need be filled.
    """
    kept: dict[int, set[int]] = {rank.rank: set() for rank in run.ranks}
    for batch in run.batches.columns(decoded):
        kept[batch.rank].add(batch.step)
        yield from zip(
            *_columns(batch.figures, repeat(batch.step), batch.rank), *_words(run, batch), strict=False
        )
    for rank in run.ranks:
        others = rank.samples[~np.isin(rank.samples["step"], list(kept[rank.rank]))]
        for start in range(0, len(others), _CHUNK):
            chunk = others[start : start + _CHUNK]
            yield from zip(*_columns(chunk, chunk["step"].tolist(), rank.rank), *_NO_WORDS, strict=False)
    for other in run.events_of(OtherBatch):
        more: list[Any] = [
            chain(known, repeat(None)) for known in (other.rows, other.losses, other.classes or ())
        ]
        for ids, targets, row, loss, classes in zip(other.inputs, other.targets, *more, strict=False):
            text, target = (run.batches.decode(one) if one and decoded else None for one in (ids, targets))
            answer = classes or (target if other.targets_are_text else _labels(run, targets), None)
            place = other.phase, other.step, other.rank, row
            yield *place, len(ids), len(targets) or (classes and 1), scalar(loss), text, *answer


def _labels(run: Run, labels: Sequence[int]) -> str | None:
    """A masked language model's are tokens, and a tagger's are classes."""
    if not labels:
        return None
    return run.batches.decode(labels) if "vocab_size" in run.settings else " ".join(map(str, labels))


def _columns(figures: NDArray[np.void], steps: Any, rank: int) -> list[Any]:
    measured = (figures["flags"] & MEASURED > 0) & (figures["supervised"] != 0)
    return [
        repeat("train"),
        steps,
        repeat(rank),
        column(figures["row"], figures["row"] != UNKNOWN),
        figures["length"].tolist(),
        column(figures["supervised"], figures["supervised"] != UNKNOWN),
        column(figures["loss"], measured),
    ]


def _words(run: Run, batch: SampleColumns) -> list[Any]:
    """A classifier's target is its label or their list, a regression's its value, and a span's its text."""
    if batch.predictions:
        return [batch.texts, batch.targets, batch.predictions]
    if labels := batch.answers.get(TOKEN_LABELS):
        return [batch.texts or repeat(None), [_labels(run, one) for one in labels], repeat(None)]
    targets, predictions = (
        next(filter(None, map(batch.answers.get, names)), None)
        for names in (("label", "labels", "target"), ("prediction", "predictions", "output"))
    )
    return [
        batch.texts or repeat(None),
        map(_whole, targets) if targets else batch.targets or repeat(None),
        map(_whole, predictions) if predictions else repeat(None),
    ]


def _whole(value: float | list[int]) -> Any:
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        else scalar(value)
    )


def token_rows(run: Run) -> Iterator[Row]:
    for step in run.batches.steps():
        with suppress(DamagedBatch):
            for index, sample in enumerate(run.batches.samples(step)):
                for position, token in enumerate(sample.tokens):
                    place = step, sample.rank, sample.row, index, position
                    yield *place, token.id, token.text, token.supervised, scalar(token.loss)
