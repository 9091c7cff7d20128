"""For runs that cannot agree step by step: whether their figures are alike on the whole."""

import math

import numpy as np

from trainwreck.compare.result import Distribution
from trainwreck.run import format
from trainwreck.run.model import Floats, Run

PART = 4  # the start and the end are each this fraction of a run
STANDARD_ERRORS = 4.0
SMALLEST_CHANGE = 0.1
FEW, SMALLEST_CHANGE_OF_FEW = 5, 0.5  # so few values do not show their spread
_RATE = "highest learning rate"
_MEDIAN_ERROR = 1.25 * 1.48  # the standard error of a median, in median absolute deviations over √n


def distributions(old: Run, new: Run) -> list[Distribution]:
    before, after = _figures(old), _figures(new)
    return [_compared(name, before[name], after[name]) for name in before if name in after]


def _figures(run: Run) -> dict[str, Floats]:
    found: dict[str, Floats] = {}
    for name, spoken in (("loss", "loss"), ("grad_norm", "gradient norm")):
        values = run.curve(name).values
        if (skipped := run.curve("skipped")) and len(skipped) == len(values):
            values = values[skipped.values == 0]  # a GradScaler overflows on purpose
        part = math.ceil(len(values) / PART)
        found |= {f"{spoken}, first quarter": values[:part], f"{spoken}, last quarter": values[-part:]}
    found["last evaluation loss"] = run.curve("eval_loss").values[-1:]
    found[_RATE] = np.sort(run.curve("learning_rate").values)[-1:]
    if run.ranks:
        samples = np.concatenate([rank.samples for rank in run.ranks])
        samples = samples[samples["length"] > 0]
        found["tokens in a sample"] = samples["length"].astype(float)
        supervised = samples["supervised"]
        found["of those, in the loss"] = supervised[supervised != format.UNKNOWN].astype(float)
    return {name: values for name, values in found.items() if len(values)}


def _compared(name: str, before: Floats, after: Floats) -> Distribution:
    with np.errstate(invalid="ignore"):
        old, new = float(np.median(before)), float(np.median(after))
    if not (math.isfinite(old) and math.isfinite(new)):
        return Distribution(name, old, new, math.isfinite(old) != math.isfinite(new))
    errors = _standard_error(before), _standard_error(after)
    are_few = name != _RATE and min(len(before), len(after)) < FEW
    change = SMALLEST_CHANGE_OF_FEW if are_few else SMALLEST_CHANGE
    least = max(STANDARD_ERRORS * math.hypot(*errors), change * max(abs(old), abs(new)))
    return Distribution(name, old, new, abs(old - new) > least)


def _standard_error(values: Floats) -> float:
    """Of the median. The spread is that between neighbours, so that a curve's steady fall is no noise."""
    changes = np.diff(values[np.isfinite(values)])
    spread = np.median(np.abs(changes - np.median(changes))) / math.sqrt(2) if len(changes) else 0.0
    return float(_MEDIAN_ERROR * spread / math.sqrt(len(values)))
