"""A quick guess at how much a step's batch will be wanted later. It decides only what is kept.

It is plain Python, since on a few samples that costs a step less than numpy does.
"""

import math
from collections import deque
from statistics import median
from typing import Any

from numpy.typing import NDArray

from trainwreck.run import format

HISTORY = 31
CERTAIN = 1e9
UNSUPERVISED = 3.0


class BatchPriority:
    """About 1 for an ordinary step: the largest ratio of a figure to its recent median."""

    def __init__(self) -> None:
        self._recent: list[deque[float]] = [deque(maxlen=HISTORY) for _ in range(3)]
        self._first = True

    def of(
        self, loss: float | None, gradient_norm: float | None, samples: NDArray[Any], odd: list[float]
    ) -> float:
        figures = [abs(loss or 0.0), math.sqrt(gradient_norm or 0.0), max([0.0, *odd])]
        # The first batch shows the faults that are in every batch.
        first, self._first = self._first, False
        if not math.isfinite(figures[0] + figures[2]) or first:
            return CERTAIN
        score = UNSUPERVISED if 0 in samples["supervised"].tolist() else 0.0
        for figure, recent in zip(figures, self._recent, strict=True):
            if math.isfinite(figure):
                recent.append(figure)
                score = max(score, figure / (median(recent) or math.inf))
        return score if math.isfinite(figures[1]) else max(score, UNSUPERVISED)


def oddness(samples: NDArray[Any]) -> list[float]:
    """Each sample's loss, which counts for less where it is a mean over few tokens."""
    counts = samples["supervised"].tolist()
    weights = {n: math.sqrt(n / (n + format.NOISY_TOKENS)) if n > 0 else 0.0 for n in set(counts)}
    losses = zip(samples["loss"].tolist(), counts, strict=True)
    return [loss * weights[count] if math.isfinite(loss) else math.inf for loss, count in losses]


def summary(samples: NDArray[Any], odd: list[float]) -> NDArray[Any]:
    """At most STEP_SAMPLES of a step's samples: the oddest few, and an even spread of the rest."""
    if len(samples) <= format.STEP_SAMPLES:
        return samples
    oddest = sorted(range(len(samples)), key=odd.__getitem__, reverse=True)[: format.STEP_SAMPLES // 8]
    others = format.STEP_SAMPLES - len(oddest)
    spread = [place * (len(samples) - 1) // (others - 1) for place in range(others)]
    return samples.take(sorted({*oddest, *spread}))
