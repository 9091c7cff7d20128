"""**What it checks.** A regressor's last activation can produce its targets. A sigmoid gives 0 to 1, a tanh -1 to 1,
and a ReLU nothing below 0. It reports a squared or Huber loss with a tenth of its targets well outside that range, in
most of the first steps.

**Why it hurts.** The loss has a floor that no training can pass. The output sticks at the end of its range, where the
gradient vanishes.

**Known false alarms.** None known. Targets that only stray over the edge, as with added noise, are not reported.

**Fix.** Remove the last activation, or rescale the targets to its range.
"""

import math

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.run.measurements.update import LossOperands, Regression

_RANGES = {
    "sigmoid": (0, 1),
    "softmax": (0, 1),
    "tanh": (-1, 1),
    "relu": (0, math.inf),
    "softplus": (0, math.inf),
}
MARGIN = 0.25
MIN_STEPS = 2


@detector(LossOperands, at="loss, forward")
def check(run: RunView) -> Fault | None:
    seen = [(one.step, one.regression) for one in run.events_of(LossOperands) if one.regression]
    if not seen:
        raise NotApplicable("No squared or Huber loss was seen.")
    beyond = [(step, found) for step, found in seen if _is_beyond(found)]
    if len(beyond) < max(MIN_STEPS, len(seen) / 2):
        return None
    step, found = beyond[0]
    low, high = _RANGES[str(found.activation)]
    reach = f"lies between {low} and {high}" if high < math.inf else "is never negative"
    message = lines(
        f"The model's output comes from a {found.activation}, and so {reach}.",
        f"Its targets run from {found.deciles[0]:.3g} to {found.deciles[-1]:.3g}, and many can never be reached.",
    )
    fix = f"Remove the last {found.activation}, or rescale the targets to its range."
    return Fault("warning", message, fix, step, {"activation": found.activation, "deciles": found.deciles})


def _is_beyond(found: Regression) -> bool:
    low, high = _RANGES.get(found.activation or "", (-math.inf, math.inf))
    return found.deciles[1] < low - MARGIN or found.deciles[-2] > high + MARGIN
