"""A step's samples, and which of their tokens count as costly."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trainwreck.run.format import PER_SEQUENCE, UNKNOWN
from trainwreck.run.model import Rank, Run
from trainwreck.run.samples import Sample, Token, by_share

SURPRISE = 3.0  # nats: such a token is 20 times less likely than the usual one
LOOK_BACK = 20
NOT_KEPT = "it was not identified, and the batch was not kept"


def with_bare_samples(run: Run, step: int, kept: Sequence[Sample]) -> Sequence[Sample]:
    """`kept`, and the rows and figures of the ranks that kept no batch. Largest share of the loss first."""
    keeping = {sample.rank for sample in kept}
    others = [rank for rank in run.ranks if rank.rank not in keeping]
    entries = [(rank.rank, entry) for rank in others for entry in figures_at(rank, step)]
    per_sequence = any(entry["flags"] & PER_SEQUENCE for _, entry in entries)
    bare = [
        Sample.of(rank, entry.tolist()[1:], NOT_KEPT if entry["row"] == UNKNOWN else None, text=None)
        for rank, entry in entries
    ]

    def cost(sample: Sample) -> float | None:
        return sample.loss and sample.loss * (1 if per_sequence else sample.supervised_tokens or 0)

    return by_share([(cost(sample), sample) for sample in (*kept, *bare)]) if bare else kept


def figures_at(rank: Rank, step: int) -> NDArray[np.void]:
    steps = rank.samples["step"]  # not contiguous, so numpy's own search would copy all of it
    return rank.samples[bisect_left(steps, step) : bisect_right(steps, step)]


def usual_loss(run: Run, step: int) -> float | None:
    """The median loss of the steps just before `step`."""
    recent = run.curve("loss").until(step - 1).values[-LOOK_BACK:]
    recent = recent[np.isfinite(recent)]
    return float(np.median(recent)) if len(recent) else None


def costly_threshold(run: Run, step: int, samples: Sequence[Sample]) -> float:
    """A whole batch can be bad, so the steps before it have a say in what is usual."""
    if any("margin" in sample.answers for sample in samples):  # a pair's loss is no loss of its tokens
        of_tokens = [token.loss for sample in samples for token in sample.tokens if token.loss is not None]
        return float(np.median(np.nan_to_num(of_tokens or [0.0]))) + SURPRISE
    losses = [sample.loss for sample in samples if sample.loss is not None and math.isfinite(sample.loss)]
    levels = [float(np.median(losses)) if losses else None, usual_loss(run, step)]
    return min((level for level in levels if level is not None), default=0.0) + SURPRISE


def is_costly(token: Token, threshold: float) -> bool:
    return token.supervised and token.loss is not None and not token.loss <= threshold
