"""The learning rate is zero for a good part of the run.

## What it checks

Whether the rate is exactly zero in three or more records running, over a tenth of the run or more. A
warm-up that starts at zero, a schedule that ends there, and the first steps that a GradScaler skips are
healthy. So is a rate that only reads as zero through rounding, which shows in a loss that goes on falling.

## Why it hurts

Those steps cost as much as any other, and change nothing.

## Known false alarms

A log that shows the rate of one parameter group, which is frozen on purpose while the others train.

## The fix

Give the scheduler the true number of optimizer steps, and step it once for each. To train on after a
finished run, load the weights and start a new schedule, instead of resuming.
"""

import numpy as np

from trainwreck.detectors.base import Fault, RunView, detector
from trainwreck.detectors.symptoms.curves import (
    CURVES,
    MIN_RECORDS,
    SCALER_HALVINGS,
    finite,
    need,
    symptom,
    where,
)
from trainwreck.detectors.symptoms.stats import fall, streaks
from trainwreck.run.model import Series

MIN_STREAK = 3
MIN_SHARE = 0.1
SIGMAS = 4


@detector(*CURVES)
def check(run: RunView) -> Fault | None:
    rates = finite(run.curve("learning_rate"))
    idle = find_idle_steps(run)
    if idle is None:
        need(rates, "learning rate")
        return None
    first, last = idle
    count = int(np.count_nonzero(rates.values == 0))
    lines = [
        f"The learning rate is zero from step {first:,} to {last:,}: {count:,} of {len(rates):,} records."
    ]
    evidence = {"zero_records": count, "records": len(rates), "last_zero_step": last}
    return symptom("error" if count == len(rates) else "warning", first, lines, evidence)


def find_idle_steps(run: RunView) -> tuple[int, int] | None:
    """The first and last step of the first stretch that was wasted at a rate of zero."""
    rates = finite(run.curve("learning_rate"))
    for streak in streaks(rates.values == 0):
        if streak.stop - streak.start < max(MIN_STREAK, MIN_SHARE * len(rates)):
            continue
        first, last = int(rates.steps[streak.start]), int(rates.steps[streak.stop - 1])
        if streak.start == 0 and _scaler_may_be_starting(run, last):
            continue
        if not _falls(finite(run.curve("loss")), first, last):
            return first, last
    return None


def _scaler_may_be_starting(run: RunView, step: int) -> bool:
    """A warm-up stays at zero for as long as a GradScaler skips steps."""
    applied = len(finite(run.curve("grad_norm").until(step)))
    return step <= 2 * SCALER_HALVINGS and applied < MIN_STREAK


def _falls(loss: Series, first: int, last: int) -> bool:
    # The stretch's first record still averages over steps from before it.
    values = where(loss, (loss.steps > first) & (loss.steps <= last)).values
    if len(values) < MIN_RECORDS:
        return False
    drop, error = fall(values, len(values) // 3)
    return drop > SIGMAS * error
