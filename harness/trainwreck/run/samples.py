"""What the model was fed: the samples of the steps whose batches were kept."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trainwreck.errors import InputError
from trainwreck.run.format import MEASURED, UNKNOWN
from trainwreck.run.records.base import Private, Public


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    supervised: bool
    loss: float | None  # the cost of predicting this token, where that was measured


@dataclass(frozen=True)
class Sample:
    """One data set row as the model got it. Each document of a packed sequence is a sample."""

    rank: int
    micro_batch: int
    row: int | None
    row_note: Public[str | None]  # why `row` is None, or what makes it uncertain
    loss: float | None  # mean over the supervised tokens
    share: float | None  # of the step's loss, over all kept ranks
    supervised_tokens: int | None  # None where neither labels nor a token's loss were seen
    length: int
    text: Private[str | None]  # None under --no-text, and where there was no tokenizer or no text
    tokens: Sequence[Token] = ()  # empty under --no-text; an encoder-decoder's target follows its source
    other_inputs: Public[Mapping[str, Sequence[int]]] = field(default_factory=dict)  # images, audio: shapes
    # `label` and `prediction`, with `end_label` and `end_prediction` for a span; or the lists `labels` and
    # `predictions`; or `target` and `output`; or `pair`, `chosen` and `margin`; or `token labels`.
    # Empty under --no-text
    answers: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, rank: int, figures: Sequence[Any], note: str | None, text: str | None, **more: Any) -> Self:
        """`figures` is a record of `format.SAMPLE`."""
        row, loss, supervised, length, micro_batch, flags = figures
        loss = loss if flags & MEASURED and supervised else None
        row, supervised = (None if figure == UNKNOWN else figure for figure in (row, supervised))
        return cls(rank, micro_batch, row, note, loss, None, supervised, length, text, **more)


def answer_span(answers: Mapping[str, Any], name: str) -> slice:
    """Of a sample's tokens, for `label` or `prediction`. It is empty where it lies outside them."""
    start, end = (int(np.nan_to_num(answers[key])) for key in (name, f"end_{name}"))
    return slice(start, end + 1) if min(start, end) >= 0 else slice(0, 0)


def by_share(costed: Sequence[tuple[float | None, Sample]]) -> list[Sample]:
    """Each comes with what it adds to the step's loss, and gets its share. A NaN is first, and then the largest."""
    total = sum(cost for cost, _ in costed if cost is not None and math.isfinite(cost))
    return [
        replace(sample, share=cost / total if total and cost is not None and math.isfinite(cost) else None)
        for cost, sample in sorted(costed, key=lambda pair: _precedence(pair[0]))
    ]


def _precedence(cost: float | None) -> float:
    return math.inf if cost is None else -cost if math.isfinite(cost) else -math.inf


@dataclass(frozen=True)
class SampleColumns:
    """One micro-batch, a column at a time, which is quick enough to read a whole recording."""

    step: int
    rank: int
    figures: NDArray[np.void]  # of dtype format.SAMPLE
    answers: Mapping[str, Sequence[Any]]
    texts: Sequence[str | None] = ()
    targets: Sequence[str | None] = ()  # the supervised part of each text, or its answer
    predictions: Sequence[str | None] = ()  # of an answer


class DamagedBatch(InputError):
    """A step's batch may have been kept, and cannot be read."""


class Batches:
    """The kept batches of a run. This base has none, as a log has none."""

    def steps(self) -> Sequence[int]:
        """The steps whose batches were kept by at least one rank, in order."""
        return ()

    def samples(self, step: int) -> Sequence[Sample]:
        """Largest share of the loss first. Empty where the step was not kept. Raises DamagedBatch."""
        return ()

    def columns(self, decoded: Collection[str]) -> Iterable[SampleColumns]:
        """Every kept micro-batch that can be read."""
        return ()

    def decode(self, ids: Sequence[int]) -> str | None:
        """None where the vocabulary was not kept."""
        return None
