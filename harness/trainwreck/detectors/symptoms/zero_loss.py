"""The training loss is exactly 0.0.

## What it checks

Whether the loss reads 0.0 in two records running, or in 1% of all records. A rarer zero is a note. So is
a loss that fell steadily until it rounded to zero, unless half of the run was spent there. The loss of a
policy run such as GRPO is zero by construction, and is not judged.

## Why it hurts

Cross-entropy on real data is never exactly zero. Trainer logs a NaN loss as 0.0, and a batch without a
supervised token can cost exactly nothing. Either way those steps teach the model nothing.

## Known false alarms

A hinge loss, or an easy task with a small batch, can reach a true zero. So can a test that means to
learn one batch by heart.

## The fix

Count the labels that are not -100 in a few batches. Set `logging_nan_inf_filter=False` to see a hidden
NaN. If the zero is real, stop earlier, and make sure that the answer is not in the input.
"""

import numpy as np

from trainwreck.detectors.base import Fault, NotApplicable, RunView, Severity, detector
from trainwreck.detectors.objective import require_fixed_targets
from trainwreck.detectors.symptoms.curves import (
    CURVES,
    ROUNDS_TO_ZERO,
    figure,
    finite,
    is_policy_run,
    need,
    symptom,
)

OFTEN = 0.01
MOSTLY = 0.5


@detector(*CURVES)
def check(run: RunView) -> Fault | None:
    require_fixed_targets(run)
    if is_policy_run(run):
        raise NotApplicable("a policy-gradient loss is zero by construction")
    loss = finite(run.curve("loss"))
    zero = loss.values == 0
    if run.ranks:
        # A loss that has both signs passes through zero. A log's zero may be a hidden NaN, whatever its signs.
        zero &= not (loss.values < 0).any()
    if not zero.any():
        need(loss, "training loss")
        return None
    first, count = int(zero.argmax()), int(zero.sum())
    step, before = int(loss.steps[first]), loss.values[:first]
    lines = [f"The loss is exactly 0.0 in {count:,} of {len(loss):,} records, first at step {step:,}."]
    severity: Severity
    # The second test keeps a loss whose whole scale is tiny from passing as one that has been learned.
    if first and before.min() <= min(ROUNDS_TO_ZERO, OFTEN * before.max()):
        lines.append(f"It had come down to {figure(before.min())} by then, so it may only be rounded.")
        severity = "warning" if zero.mean() >= MOSTLY else "note"
    else:
        if first:
            lines.append(f"The record before reads {figure(before[-1])}.")
        repeated = bool(np.any(zero[1:] & zero[:-1]))
        severity = "warning" if repeated or zero.mean() >= OFTEN else "note"
        if repeated and zero[-1]:
            severity = "error"
    return symptom(severity, step, lines, {"zero_records": count, "records": len(loss)})
