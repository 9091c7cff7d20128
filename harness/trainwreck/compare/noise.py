"""Tells rounding from a difference.

Rounding errors feed on themselves as a model trains, so no fixed tolerance holds for long. They grow gradually,
though, and a change to the run comes as a jump. So a gap is allowed up to a floor for the precision, or up to
GROWTH times the largest gap so far.
"""

from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike

from trainwreck.run.model import Floats

GROWTH = 10.0
FRESH_STEPS = 3  # after these, one flipped ReLU or routing decision can turn a tiny gap into a jump
# The spacing of the values just above 1, from the finest to the coarsest.
SPACING = {
    "float64": 2.0**-52,
    "float32": 2.0**-23,
    "tfloat32": 2.0**-10,
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
}
# Relative gaps: in float32, at first and once the runs have drifted, and the same in a narrower precision.
_FLOORS = {
    "forward": ((1e-4, 2e-3), (2e-2, 5e-2)),
    "loss": ((1e-4, 2e-3), (1e-2, 3e-2)),
    "gradient": ((5e-3, 5e-2), (8e-2, 0.25)),  # of a norm
    "direction": ((1e-2, 0.1), (0.25, 0.5)),  # of the sampled values
    "update": ((2e-5, 5e-2), (2e-5, 0.25)),
}
# Some models amplify rounding. In pythia-14m, another split of a batch moves the float32 gradients by percents.
# A forward gap of ten spacings gives such a model away. These are the gaps that it allows, and their limits.
_TOUCHY_FORWARD = 1e-6
_FROM_FORWARD = {"gradient": (0.2, 0.45), "direction": (0.4, 0.9)}
# What a gradient that rounding has turned does to the next steps.
_FROM_DIRECTION = {"forward": 0.3, "loss": 0.3, "gradient": 3.0}


def coarsest(*precisions: str) -> str:
    return max(["float32", *precisions], key=SPACING.__getitem__)


def is_narrow(precision: str) -> bool:
    return SPACING[precision] > SPACING["float32"]


def gaps(old: ArrayLike, new: ArrayLike, cushion: float = 0.0) -> Floats:
    """Each pair's distance over its size plus `cushion`. Two NaNs or infinities agree, and one alone does not."""
    old, new = np.asarray(old, np.float64), np.asarray(new, np.float64)
    with np.errstate(all="ignore"):
        found = np.abs(old - new) / (np.maximum(np.abs(old), np.abs(new)) + cushion)
    finite = np.isfinite(old), np.isfinite(new)
    return np.where(finite[0] != finite[1], np.inf, np.where(finite[0] & (old != new), found, 0.0))


class Noise:
    """The gaps that one walk has put down to rounding. It may cover each job of a resumed run in turn."""

    def __init__(self, narrow: bool) -> None:
        self.largest: defaultdict[str, float] = defaultdict(float)  # by measure, this step's too
        self.drifted = False
        self.swamped_at: int | None = None  # the step from which rounding would hide a change in the gradient
        self._narrow, self._steps = narrow, 0

    @property
    def exact(self) -> bool:
        """Whether all that was compared so far was equal bit for bit."""
        return not any(self.largest.values())

    def floor(self, measure: str) -> float:
        return _FLOORS[measure][self._narrow][self.drifted]

    def allowed(self, measure: str, *causes: str) -> float:
        """`causes` are the measures whose rounding carries over into this one."""
        seen = max(self.largest[name] for name in (measure, *causes))
        gain, most = (0.0, 0.0) if self._narrow else _FROM_FORWARD.get(measure, (0.0, 0.0))
        touchy = min(gain * (self.largest["forward"] / _TOUCHY_FORWARD) ** 2, most)
        turned = _FROM_DIRECTION.get(measure, 0.0) * self.largest["direction"]
        return max(self.floor(measure), GROWTH * seen, touchy, turned)

    def accept(self, measure: str, gap: float, allowed: float = np.inf) -> bool:
        """Puts the gap down to rounding, if it is allowed."""
        if gap <= allowed:
            self.largest[measure] = max(self.largest[measure], float(gap))
        return gap <= allowed

    def end_step(self, step: int) -> None:
        self._steps += 1
        self.drifted |= self._steps >= FRESH_STEPS and not self.exact
        if self.swamped_at is None and self.allowed("gradient", "forward") >= 1:
            self.swamped_at = step
