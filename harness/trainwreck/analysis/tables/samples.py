"""The rows of `samples` and `tokens`."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainwreck.analysis.tables.values import Row, column, scalar
from trainwreck.run.format import MEASURED, UNKNOWN
from trainwreck.run.measurements.evaluation import OtherBatch
from trainwreck.run.model import Run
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
        yield from zip(*_columns(batch.figures, repeat(batch.step), batch.rank), *_words(batch), strict=False)
    for rank in run.ranks:
        others = rank.samples[~np.isin(rank.samples["step"], list(kept[rank.rank]))]
        for start in range(0, len(others), _CHUNK):
            chunk = others[start : start + _CHUNK]
            yield from zip(*_columns(chunk, chunk["step"].tolist(), rank.rank), *_NO_WORDS, strict=False)
    for other in run.events_of(OtherBatch):
        rows, losses = (chain(known, repeat(None)) for known in (other.rows, other.losses))
        for ids, targets, row, loss in zip(other.inputs, other.targets, rows, losses, strict=False):
            texts = [run.batches.decode(tokens) if tokens and decoded else None for tokens in (ids, targets)]
            if targets and not other.targets_are_text:
                texts[1] = " ".join(map(str, targets))
            place = other.phase, other.step, other.rank, row
            yield *place, len(ids), len(targets) or None, scalar(loss), *texts, None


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


def _words(batch: SampleColumns) -> list[Any]:
    """A classifier's target is its label or their list, a regression's its value, and a span's its text."""
    if batch.predictions:
        return [batch.texts, batch.targets, batch.predictions]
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
