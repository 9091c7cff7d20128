"""The gradient norm is orders of magnitude too large.

## What it checks

The norm before clipping, in three ways:

- Bursts: 100 times the usual norm and 10 times the starting norm, either again and again, or once and
  beyond what the tail of the run's own noise reaches.
- Growth: the run ends at 50 times its earlier norm, and the loss did not fall meanwhile.
- Size: the median norm is 10,000 times the starting loss. This ratio is free of the loss's scale.

## Why it hurts

Clipping limits the step, but keeps its direction. When one tensor or one sample makes up nearly all of
the norm, the rest of the gradient is scaled down to nothing. Without clipping the weights are thrown far.

## Known false alarms

A norm that was read before a GradScaler unscaled it is huge and harmless. With a batch of one, a task
that is mostly solved can give a few large norms among many tiny ones.

## The fix

Find the tensor that the gradient comes from. If it is always the same one, check how it was tied and
initialised. If bursts come with spikes of the loss, lower the learning rate.
"""

import math

import numpy as np

from trainwreck.detectors.base import Fault, RunView, detector
from trainwreck.detectors.objective import require_fixed_targets
from trainwreck.detectors.symptoms.curves import (
    CURVES,
    figure,
    is_policy_run,
    need,
    positive,
    starting_level,
    symptom,
    where,
)
from trainwreck.detectors.symptoms.stats import fall, in_blocks, median, quantile, tail_limit, trailing_median
from trainwreck.run.model import Series

WINDOWS = (20, 200)  # the least and the most records that give the usual norm
MIN_BEFORE = 4
BURST = 100
BURST_OVER_ORDINARY = 30
BURST_OVER_START = 10
RECURRING_SHARE = 0.002
RECURRING_COUNT = 3
GROWTH = 50
RUNAWAY_GROWTH = 1000  # too much even for a run whose loss falls
BLOCKS = 12
NORM_OVER_LOSS = 10_000
ROUNDED_ZERO = 1e-6


@detector(*CURVES, parts=("gradients",), sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    require_fixed_targets(run)
    norms = positive(run.curve("grad_norm"))
    if len(norms) > MIN_BEFORE and (fault := _bursts(run, norms) or _growth(run, norms) or _size(run, norms)):
        return fault
    need(norms, "gradient norm")
    return None


def _bursts(run: RunView, norms: Series) -> Fault | None:
    values = norms.values
    # A norm that swings between tiny and ordinary has the ordinary one as its upper quartile.
    ordinary = min(quantile(values, 0.75), quantile(values[: max(len(values) // 3, MIN_BEFORE)], 0.75))
    recent = trailing_median(values, int(np.clip(len(values) // 4, *WINDOWS)))
    floor = max(BURST_OVER_ORDINARY * ordinary, BURST_OVER_START * values[:MIN_BEFORE].max())
    high = (values >= BURST * recent) & (values >= floor)
    high[:MIN_BEFORE] = False
    count, first = int(high.sum()), int(high.argmax())
    if not count:
        return None
    if count < max(RECURRING_COUNT, RECURRING_SHARE * len(values)):
        jumps = np.log(values / recent)
        if jumps[high].max() <= tail_limit(jumps[~high], len(values)):
            return None
    peak = int(np.where(high, values, 0).argmax())
    step, level = int(norms.steps[first]), float(recent[first])
    lines = [
        f"The gradient norm burst from a median of {figure(level)} to {figure(values[first])} at step {step:,}.",
        f"It is {BURST} times its usual size or more in {count:,} of {len(values):,} records, "
        f"and reaches {figure(values[peak])} at step {norms.steps[peak]:,}.",
    ]
    evidence = {"usual_grad_norm": level, "peak_grad_norm": float(values[peak]), "burst_records": count}
    return symptom("warning", step, lines, evidence)


def _growth(run: RunView, norms: Series) -> Fault | None:
    blocks = in_blocks(norms, max(len(norms) // BLOCKS, 1))
    if len(blocks) < 2 * MIN_BEFORE:
        return None
    early = quantile(norms.values[: len(norms) // 3], 0.75)
    late = float(blocks.values[-3:].min() if len(blocks) == len(norms) else blocks.values[-1])
    if late < GROWTH * early:
        return None
    calm = np.flatnonzero(blocks.values[:-1] <= math.sqrt(GROWTH) * early)
    step = int(blocks.steps[calm[-1] + 1 if len(calm) else 0])
    loss = positive(run.curve("loss"))
    since = where(loss, loss.steps >= norms.steps[len(norms) // 3]).values
    if late < RUNAWAY_GROWTH * early and len(since) > MIN_BEFORE:
        drop, error = fall(since, len(since) // 3)
        if drop > 2 * error:
            return None
    lines = [
        f"The gradient norm grew from step {step:,} on, to a level of {figure(late)} over its last records.",
        f"In the first third of the run, three quarters of its records were {figure(early)} or less.",
    ]
    return symptom("warning", step, lines, {"usual_grad_norm": early, "final_grad_norm": late})


def _size(run: RunView, norms: Series) -> Fault | None:
    loss = positive(run.curve("loss"))
    if not len(loss) or is_policy_run(run):
        return None
    norm, start = median(norms.values), max(starting_level(loss.values), median(loss.values))
    # A loss of either sign, such as a policy gradient's, can be 0 but for rounding, whatever its gradient.
    if norm < NORM_OVER_LOSS * start or start < ROUNDED_ZERO or (run.curve("loss").values < 0).any():
        return None
    step = int(norms.steps[np.argmax(norms.values >= NORM_OVER_LOSS * start)])
    lines = [
        f"The median gradient norm is {figure(norm)}, which is {figure(norm / start)} times "
        f"the usual loss of {figure(start)}."
    ]
    return symptom("warning", step, lines, {"median_grad_norm": norm, "loss": start})
