"""How far each sample's loss lies above that of the samples before it."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from trainwreck.detectors.symptoms.stats import SIGMAS_TO_90TH, trailing_median
from trainwreck.run import format
from trainwreck.run.model import Floats, Ints, Rank, Run

HISTORY_SAMPLES = 64
HISTORY_STEPS = (5, 31)
BLOCK_STEPS = 256  # the spread is measured afresh in each
MIN_SPREAD = 0.1  # nats


@dataclass(frozen=True, eq=False)
class RankScores:
    rank: int
    samples: NDArray[np.void]
    places: NDArray[Any]  # of each sample's step in `Scores.steps`
    sigmas: NDArray[Any]


@dataclass(frozen=True, eq=False)
class Scores:
    steps: Ints
    means: Floats  # of each step's samples
    usual: Floats  # the median of `means` over the steps before
    spreads: Floats
    ranks: list[RankScores]

    def sigmas_above(self, samples: NDArray[Any], place: int, level: float) -> NDArray[Any]:
        return (samples["loss"] - level) * reliability(samples) / self.spreads[place]


def reliability(samples: NDArray[Any]) -> NDArray[Any]:
    """A mean over a few tokens is mostly chance, and counts for less."""
    tokens = samples["supervised"].astype(np.float32)
    return np.where(
        samples["flags"] & format.PER_SEQUENCE, 1, np.sqrt(tokens / (tokens + format.NOISY_TOKENS))
    )


_scored: WeakKeyDictionary[Rank, Scores | None] = WeakKeyDictionary()


def score_samples(run: Run) -> Scores | None:
    if not run.ranks:
        return None
    key = run.ranks[0]  # each detector has its own view of the run, and they share its ranks
    if key not in _scored:
        _scored[key] = _score(run)
    return _scored[key]


def _score(run: Run) -> Scores | None:
    usable = {rank.rank: _usable(rank.samples) for rank in run.ranks}
    if not any(len(samples) for samples in usable.values()):
        return None
    steps = np.unique(np.concatenate([np.unique(samples["step"]) for samples in usable.values()])).astype(
        np.int64
    )
    places = {rank: steps.searchsorted(samples["step"]) for rank, samples in usable.items()}
    weights = {rank: reliability(samples) for rank, samples in usable.items()}
    totals = sum(np.bincount(places[r], weights[r] ** 2 * s["loss"], len(steps)) for r, s in usable.items())
    means = np.asarray(totals) / sum(
        np.bincount(places[rank], weights[rank] ** 2, len(steps)) for rank in usable
    )
    per_step = sum(map(len, usable.values())) / len(steps)
    usual = trailing_median(means, int(np.clip(HISTORY_SAMPLES / per_step, *HISTORY_STEPS)), exact=True)

    excess = {r: ((s["loss"] - usual[places[r]].astype(np.float32)) * weights[r]) for r, s in usable.items()}
    # While the loss falls, `usual` lags, and that lag is no spread between samples.
    centre = means if per_step >= HISTORY_STEPS[0] else usual
    spreads = np.empty(len(steps))
    for end in range(len(steps), 0, -BLOCK_STEPS):
        start = max(end - BLOCK_STEPS, 0)
        block = []
        for rank, samples in usable.items():
            part = slice(*places[rank].searchsorted([start, max(end, BLOCK_STEPS)]))
            block.append((samples["loss"][part] - centre[places[rank][part]]) * weights[rank][part])
        middle, high = np.quantile(np.concatenate(block), [0.5, 0.9])
        spreads[start:end] = max((high - middle) / SIGMAS_TO_90TH, MIN_SPREAD)
    ranks = [
        RankScores(r, s, places[r], excess[r] / spreads[places[r]].astype(np.float32))
        for r, s in usable.items()
    ]
    return Scores(steps, means, usual, spreads, ranks)


def _usable(samples: NDArray[Any]) -> NDArray[Any]:
    usable = (
        (samples["flags"] & format.MEASURED > 0) & (samples["supervised"] > 0) & np.isfinite(samples["loss"])
    )
    return samples if usable.all() else samples[usable]
