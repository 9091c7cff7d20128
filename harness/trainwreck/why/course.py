"""The course of a few steps of training, and whether it or its difference from another is beyond the noise."""

import math
from dataclasses import dataclass

import numpy as np

from trainwreck.detectors.symptoms.curves import finite, is_policy_run
from trainwreck.detectors.symptoms.stats import fall, median, noise, quantile
from trainwreck.run.model import Floats, Run

FEWEST_STEPS = 6
SIGMAS = 2
MIN_GAIN = 0.02  # of the level: a steady curve can show a fall that is of no use to anyone
WILD = 10.0  # times the highest loss of another run
BURST = 2.0  # times the first loss


@dataclass(frozen=True, eq=False)
class Course:
    curve: str  # `loss`, or the `reward` of a policy run
    values: Floats

    @classmethod
    def of(cls, run: Run) -> "Course":
        curve = "reward" if len(run.curve("reward")) else "loss"
        return cls(curve, run.curve(curve).values)

    def to_dict(self) -> dict[str, object]:
        return {
            "curve": self.curve,
            "steps": self.steps,
            "start": self.start,
            "end": self.end,
            "noise": self.noise,
        }

    @property
    def steps(self) -> int:
        return len(self.values)

    @property
    def costs(self) -> Floats:
        """The finite values, with lower being better."""
        values = np.clip(self.values[np.isfinite(self.values)], -1e100, 1e100)
        return -values if self.curve == "reward" else values

    @property
    def start(self) -> float | None:
        return float(self.values[0]) if self.steps else None

    @property
    def end(self) -> float | None:
        """The median of the last fifth of the steps."""
        last = self.values[-max(self.steps // 5, 1) :]
        if np.isfinite(last).all():
            return median(last) if len(last) else None
        return float(last[~np.isfinite(last)][-1])

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    @property
    def noise(self) -> float:
        """The standard deviation of one step about the trend."""
        return noise(self.costs)

    @property
    def scale(self) -> float:
        return median(np.abs(self.costs))

    @property
    def peak(self) -> float:
        """The highest level that lasts for two steps."""
        return float(np.minimum(self.costs[1:], self.costs[:-1]).max())

    @property
    def bursts(self) -> bool:
        return self.curve == "loss" and self.peak > BURST * self.costs[0] > 0

    @property
    def learns(self) -> bool:
        if len(self.costs) < FEWEST_STEPS:
            return False
        # To come down from a burst is not to learn.
        recovers = not self.bursts or fall(self.costs, 1)[0] > MIN_GAIN * self.scale
        return recovers and _falls(self.costs, MIN_GAIN * self.scale)

    def gain_over(self, other: "Course", sigmas: float = SIGMAS) -> float:
        """How much better this one ends, as a share of the larger level, or 0 if that could be noise."""
        if not self.is_finite or self.steps < FEWEST_STEPS:
            return 0.0
        if not other.is_finite or other.steps < FEWEST_STEPS:
            return 1.0
        count = min(len(self.costs), len(other.costs))
        ours, theirs = (one.costs[:count][-max(count // 3, 3) :] for one in (self, other))
        if ours.min() >= 0 and quantile(theirs, 0.75) > WILD * ours.max():
            return float(1 - ours.mean() / theirs.mean())  # a wild curve also touches zero
        level = max(median(np.abs(ours)), median(np.abs(theirs)))
        # Step by step, since the two runs mostly get the same batches, whose difficulty then cancels.
        leads = (theirs - ours) / np.maximum(np.maximum(np.abs(ours), np.abs(theirs)), 1e-100)
        is_sure = leads.mean() > sigmas * leads.std(ddof=1) / math.sqrt(len(leads))
        gain = (median(theirs) - median(ours)) / level if level else 0.0
        return gain if is_sure and gain > MIN_GAIN else 0.0

    def pulls_ahead_of(self, flat: "Course") -> bool:
        """A run that stands still shows what each batch costs, and so lets a far smaller fall be seen."""
        if len(self.costs) != len(flat.costs) or len(self.costs) < FEWEST_STEPS:
            return False
        ends_lower = fall(self.costs, len(self.costs) // 3)[0] > 0 and not self.bursts
        return ends_lower and _falls(self.costs - flat.costs, MIN_GAIN * self.scale)


def _falls(costs: Floats, least: float) -> bool:
    """Learning may be over after one step, or spread over all of them."""
    falls = (fall(costs, max(len(costs) // parts, 1)) for parts in (3, 10, len(costs)))
    if any(drop > max(SIGMAS * error, least) for drop, error in falls):
        return True
    # In a short curve that falls fast, the fall itself would pass for noise.
    third = max(len(costs) // 3, 3)
    return bool(costs[:third].min() - costs[-third:].max() > max(least, SIGMAS * noise(costs)))


def is_warming_up(run: Run) -> bool:
    """Whether the rate still rose in the last third of the steps, or a GradScaler is still finding its scale."""
    skipped = run.curve("skipped").values
    if skipped.sum() > len(skipped) / 3:
        return True
    rates = finite(run.curve("learning_rate")).values
    return len(rates) > 2 and int(rates.argmax()) > 2 * len(rates) / 3


def has_no_level(run: Run) -> bool:
    """A policy's loss hovers about zero, and a GAN's follows its rival."""
    return bool(run.settings.get("adversarial")) or (is_policy_run(run) and not len(run.curve("reward")))
