"""The loss is no lower at the end of the run than at its start.

## What it checks

The last third of the run against its start: the loss, or the reward of a policy run such as GRPO. A fall
at any point passes, so a plateau after learning is healthy, and so does a better evaluation loss. A flat
curve is reported only where it could have shown progress:

- The log covers the start of training, and the noise is too small to hide a gain of 15%.
- The run took 150 steps. Fifty do if it is so steady that a gain of 1% would show.
- In the first half of its plan, it took 200 steps and a gain of 4% would show.
- It is not in a warm-up whose rates add up to almost nothing.

Twenty steps are enough where the curve never changes at all and every gradient norm is exactly zero, or where
the reward is always 0.

## Why it hurts

The run uses its whole budget, ends without an error, and saves the model that it started with.

## Known false alarms

A model that already fits its data has little to gain. A log that averages many steps in its first record
can hide a quick early fall. A preference loss at a very low rate moves little even when the model does.

## The fix

Check that the optimizer holds the trainable weights and that they change. Then train on one batch: a
sound set-up learns it by heart. If that works, raise the learning rate.
"""

import math

import numpy as np

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector
from trainwreck.detectors.objective import require_fixed_targets
from trainwreck.detectors.symptoms.curves import (
    CURVES,
    MIN_RECORDS,
    TRAIN_ON,
    evaluation_losses,
    figure,
    finite,
    interval,
    is_policy_run,
    need,
    positive,
    stages,
    symptom,
    training_loss,
)
from trainwreck.detectors.symptoms.divergence import find_climb
from trainwreck.detectors.symptoms.stats import fall, in_blocks, median, noise
from trainwreck.detectors.symptoms.zero_lr import find_idle_steps
from trainwreck.run.model import Series

MIN_GAIN = 0.02
SIGMAS = 2
DOUBT = 1.3  # standard errors: a fall between this and SIGMAS is neither progress nor its absence
LONG_RUN, LONG_RUN_PRECISION = 150, 0.15
LONG_WITHOUT_STEPS = {"record": 50, "epoch": 8}  # records, by what a log counts in place of steps
SHORT_RUN, SHORT_RUN_PRECISION = 50, 0.01
STILL_RUN = 20  # steps
EARLY_PRECISION = 0.04  # in the first half of its plan, a run may be learning slowly
ENOUGH_OF_ANY_PLAN = 200  # steps
EARLY_RECORD = 20  # steps; a later first record may already average over the learning
MIN_RATE_SUM = 1e-3  # Adam moves a weight by about the sum of its rates, at most
BLOCKS = 8
PREFERENCE_START = math.log(2)


@detector(*CURVES, sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    require_fixed_targets(run)
    policy = is_policy_run(run)
    curve = need(finite(run.curve("reward")), "reward") if policy else training_loss(run)
    costs = -curve.values if policy else curve.values
    scale = float(np.abs(costs).mean()) if policy else median(costs)
    least = MIN_GAIN * scale if curve.steps[0] <= EARLY_RECORD else 0
    parts = [] if policy else [part for part in stages(run, curve) if MIN_RECORDS <= len(part) < len(curve)]
    if any(_improved(part, least) for part in (Series(curve.steps, costs), *parts)) or _evaluation_improved(
        run
    ):
        return None
    if find_idle_steps(run) or (not policy and find_climb(run, curve)):
        raise NotApplicable("the lack of progress is reported as zero-lr or divergence")
    still = _stands_still(run, curve)
    if not still:
        _require_a_fair_chance(run, curve)
    drop, error = fall(costs, len(costs) // 3)
    if _is_long(run, curve):
        precision = EARLY_PRECISION if _is_early(run) else LONG_RUN_PRECISION
        flat = drop <= max(DOUBT * error, least) and max(drop, 0) + SIGMAS * error <= precision * scale
    else:
        steady = drop <= DOUBT * error and max(drop, 0) + SIGMAS * error <= SHORT_RUN_PRECISION * scale
        flat = steady and abs(scale - PREFERENCE_START) > MIN_GAIN
    if not (flat or still):
        raise NotChecked("the curve is too short or too noisy to show whether it improves", TRAIN_ON)
    third, name = len(curve) // 3, "reward" if policy else "loss"
    start, end = median(curve.values[:third]), median(curve.values[-third:])
    lines = [
        f"The {name} has not improved in {run.last_step:,} steps: its median is {figure(start)} in the first "
        f"third of the run, and {figure(end)} in the last.",
        (
            "The reward is exactly 0 at every record."
            if policy and not end
            else "Every gradient norm is exactly zero."
        )
        if still
        else f"A single record varies by about {figure(noise(costs))}.",
    ]
    evidence = {"curve": name, "start": start, "end": end, "noise": noise(costs), "records": len(curve)}
    return symptom("warning", int(curve.steps[0]), lines, evidence)


def _improved(costs: Series, least: float) -> bool:
    """Learning may be over after one record, spread over the run, or only just begun."""
    falls = (fall(costs.values, max(len(costs) // parts, 1)) for parts in (3, 10, 50, len(costs)))
    if any(drop > max(SIGMAS * error, least) for drop, error in falls):
        return True
    width = max(len(costs) // BLOCKS, 1)
    levels = in_blocks(costs, width).values
    return median(levels) - levels[-1] > max(2 * SIGMAS * noise(costs.values) / math.sqrt(width), least)


def _stands_still(run: RunView, curve: Series) -> bool:
    norms = run.curve("grad_norm").values
    constant = curve.values.min() == curve.values.max()
    never_rewarded = is_policy_run(run) and not curve.values.any()
    return bool(
        constant and run.last_step >= STILL_RUN and (never_rewarded or (len(norms) and not norms.any()))
    )


def _is_long(run: RunView, curve: Series) -> bool:
    return (
        len(curve) >= LONG_WITHOUT_STEPS.get(run.settings.get("step_unit", ""), math.inf)
        or run.last_step >= LONG_RUN
    )


def _evaluation_improved(run: RunView) -> bool:
    curves = (positive(series).values for series in evaluation_losses(run).values())
    return any(len(values) > 1 and values[-1] < (1 - MIN_GAIN / 2) * values[0] for values in curves)


def _require_a_fair_chance(run: RunView, curve: Series) -> None:
    steps = run.last_step
    if steps < SHORT_RUN and not _is_long(run, curve):
        raise NotChecked(f"{steps:,} steps are too few to expect progress", TRAIN_ON)
    if _starts_late(run, curve):
        raise NotChecked(
            "the log starts in the middle of training, so this may be a plateau after learning",
            "Give the log from its first step.",
        )
    if _is_early(run) and steps < ENOUGH_OF_ANY_PLAN:
        raise NotChecked("the run is still early in its plan", TRAIN_ON)
    rates = finite(run.curve("learning_rate")).values
    rising = len(rates) > 1 and rates[-1] > rates[:-1].max()
    if rising or steps <= (run.settings.get("warmup_steps") or 0):
        rate_sum = rates.mean() * steps if len(rates) else 0
        if steps < ENOUGH_OF_ANY_PLAN or rate_sum < MIN_RATE_SUM:
            raise NotChecked("the run is still warming up", TRAIN_ON)


def _is_early(run: RunView) -> bool:
    """A run that is still going, and has no known plan, may have only begun."""
    if planned := run.settings.get("max_steps"):
        return run.last_step < planned / 2
    return any(rank.ending.how == "unknown" for rank in run.ranks)


def _starts_late(run: RunView, curve: Series) -> bool:
    epochs = finite(run.curve("epoch")).values
    if len(epochs) and epochs[0] > epochs[-1] / 4 > 0:
        return True
    return bool(curve.steps[0] > max(3 * interval(curve), EARLY_RECORD, curve.steps[-1] / 20))
