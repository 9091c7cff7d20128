"""A loss or a gradient is NaN or infinite.

## What it checks

The training and evaluation losses must be finite at every record, and the reward and KL term of a policy
run at all but two. Where a recording shows that a few such steps were skipped, the finding is a warning.

A GradScaler finds its scale by overflowing: it skips up to 16 steps at the start and about one in 2,000
after that. So a non-finite gradient norm counts only where there are more than that explains, where the
run ends in a long streak of them, or where the loss beside it reads exactly 0.0.

## Why it hurts

One NaN update ruins the weights for good. Under a GradScaler the update is skipped instead, and the run
spends its time learning nothing. Trainer hides a NaN loss: it logs the mean of the other steps, or 0.0.

## Known false alarms

A GradScaler with a much shorter `growth_interval` than the default skips more steps than is allowed for.

## The fix

Find the first step and module that went wrong. Use bf16 or fp32 for a model that overflows in fp16, drop
rows that have no supervised token, and lower the learning rate if the loss climbed beforehand.
"""

import math

import numpy as np

from trainwreck.detectors.base import Fault, RunView, Severity, detector
from trainwreck.detectors.nans import DROPPED, nans_were_dropped
from trainwreck.detectors.symptoms.curves import (
    CURVES,
    SCALER_HALVINGS,
    evaluation_losses,
    interval,
    need,
    symptom,
)
from trainwreck.detectors.symptoms.stats import final_streak
from trainwreck.run.measurements.evaluation import HeldOutLoss
from trainwreck.run.model import Ints, Series

STEPS_PER_SKIP = 500  # scalers try a larger scale every 2,000 steps (DeepSpeed: 1,000, and skips twice)
MIN_STREAK = 3
START_UP_EPOCHS = 0.5
MIN_AT_LOWEST_SCALE = 3
POLICY_FIGURES = {"kl": 3, "reward": 3}  # and how many of their records must be non-finite


@detector(*CURVES, HeldOutLoss)
def check(run: RunView) -> Fault | None:
    if len(bad := _bad_steps(run.curve("loss"))):
        if nans_were_dropped(run, int(bad[0])):
            return _fault(run, "loss", "training loss", "warning", [DROPPED, *_what_the_log_showed(run)])
        return _fault(run, "loss", "training loss", "error", _what_the_log_showed(run))
    if reason := _beyond_a_scaler(run):
        return _fault(run, "grad_norm", "gradient norm", "error", [reason])
    # A stray NaN among a policy run's figures is one empty or skipped batch.
    for name, fewest in (dict.fromkeys(evaluation_losses(run), 1) | POLICY_FIGURES).items():
        if len(_bad_steps(run.curve(name))) >= fewest:
            return _fault(run, name, f"logged `{name}`", "warning", [])
    if held_out := next((one for one in run.events_of(HeldOutLoss) if not np.isfinite(one.loss)), None):
        said = f"The loss of a batch in the evaluation after step {held_out.step:,} is {held_out.loss}."
        return symptom("warning", held_out.step, [said], {"curve": "eval_loss"})
    judged = [run.curve("loss"), run.curve("grad_norm"), *evaluation_losses(run).values()]
    need(max(judged, key=len), "loss or the gradient norm")
    return None


def _bad_steps(series: Series) -> Ints:
    return series.steps[~np.isfinite(series.values)]


def _zero_steps(series: Series) -> Ints:
    return series.steps[series.values == 0]


def _beyond_a_scaler(run: RunView) -> str | None:
    """Why the non-finite gradient norms are more than a GradScaler's search for its scale, if they are."""
    norms = run.curve("grad_norm")
    bad = _bad_steps(norms)
    if not len(bad):
        return None
    if not len(run.curve("reward")) and np.isin(bad, _zero_steps(run.curve("loss"))).any():
        return "The loss beside it reads 0.0, which is how Trainer logs a NaN."
    streak = final_streak(~np.isfinite(norms.values))
    scale = run.curve("loss_scale").at(int(norms.steps[-1])) or 0
    if streak >= MIN_AT_LOWEST_SCALE and 0 < scale <= 1 and not run.ranks:
        return "The loss scale is already down to 1, so skipping steps will not cure it."
    never_finite = streak == len(norms) and _is_past_start_up(run)
    if streak >= MIN_STREAK and (never_finite or norms.steps[-1] - norms.steps[-streak] > SCALER_HALVINGS):
        return f"It has not been finite since step {norms.steps[-streak]:,}."
    # A log shows only the skips that fall on a logged step, so their count is roughly Poisson.
    expected = (SCALER_HALVINGS + (norms.steps[-1] - norms.steps[0]) / STEPS_PER_SKIP) / interval(norms)
    if len(bad) >= max(expected + 3 * math.sqrt(expected), MIN_STREAK):
        return "That is more than a GradScaler skips while it finds its scale."
    return None


def _is_past_start_up(run: RunView) -> bool:
    """For a run of few steps, or a few pasted lines that do not tell their steps."""
    if "step_unit" in run.settings:
        return bool(np.any(run.curve("epoch").values >= START_UP_EPOCHS))
    return run.last_step >= (run.settings.get("max_steps") or math.inf)


def _what_the_log_showed(run: RunView) -> list[str]:
    if "loss" not in run.logged or len(_bad_steps(run.logged["loss"])):
        return []
    zeros = np.intersect1d(_zero_steps(run.logged["loss"]), _bad_steps(run.curve("loss")))
    if len(zeros):
        return [f"The trainer's log hid this: it showed 0.0 at {len(zeros):,} of these steps."]
    return ["The trainer's log does not show it."] if len(run.logged["loss"]) else []


def _fault(run: RunView, name: str, what: str, severity: Severity, more: list[str]) -> Fault:
    series = run.curve(name)
    bad = _bad_steps(series)
    step = int(bad[0])
    lines = [
        f"The {what} is NaN or infinite in {len(bad):,} of {len(series):,} records, first at step {step:,}."
    ]
    evidence = {"curve": name, "nonfinite_records": len(bad), "records": len(series)}
    if skipped := int(np.count_nonzero(run.curve("skipped").values)):
        more = [*more, f"The GradScaler skipped {skipped:,} of {len(run.curve('skipped')):,} steps."]
        evidence["skipped_steps"] = skipped
    return symptom(severity, step, lines + more, evidence)
