"""The evaluation loss rises while the training loss falls.

## What it checks

The last evaluations against the best one. The rise must be beyond the evaluations' own noise, and must
reach 6% over three evaluations, 10% over two, or 20% in one. The training loss must have fallen since the
best evaluation: where both rise, the finding is `divergence`. Each of several evaluation sets is judged.
It is only a note where a recorded Trainer has `load_best_model_at_end`.

## Why it hurts

The model is learning its training rows by heart, and the last checkpoint is not the best one.

## Known false alarms

A model can grow overconfident, and so cost more, while its accuracy or the quality of its text still
improves. Trust the task's own metric where you have one.

## The fix

Keep the best checkpoint, train for fewer epochs, or add data.
"""

import math

import numpy as np

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector
from trainwreck.detectors.symptoms.curves import (
    CURVES,
    MIN_RECORDS,
    evaluation_losses,
    figure,
    need,
    on_log_scale,
    positive,
    require_falling_loss,
    symptom,
)
from trainwreck.detectors.symptoms.divergence import find_climb
from trainwreck.detectors.symptoms.stats import in_blocks, median, noise
from trainwreck.run.model import Series

MIN_EVALUATIONS = 3
RISES = (math.log(1.2), math.log(1.1), math.log(1.06))  # needed after one, two, and more evaluations
SIGMAS = 4
BLOCKS = 16


@detector(*CURVES, sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    require_falling_loss(run)
    curves = {name: positive(series) for name, series in evaluation_losses(run).items()}
    if not curves:
        raise NotApplicable("the run has no usable record of the evaluation loss")
    longest = need(max(curves.values(), key=len), "evaluation loss", MIN_EVALUATIONS)
    loss = positive(run.curve("loss"))
    for name, evaluation in curves.items():
        best = _best_before_a_rise(evaluation)
        if best is not None and (fault := _fault(run, loss, name, evaluation, best)):
            return fault
    need(max(loss, longest, key=len), "loss")
    return None


def _best_before_a_rise(evaluation: Series) -> int | None:
    """The index of the best evaluation, if the last ones are clearly worse."""
    if len(evaluation) < MIN_EVALUATIONS:
        return None
    logs = on_log_scale(evaluation)
    width = max(len(logs) // BLOCKS, 1)
    levels = in_blocks(logs, width).values
    after = levels[int(levels.argmin()) + 1 :][-len(RISES) :]
    if not len(after) or levels[-1] - levels.min() < RISES[len(after) - 1]:
        return None
    if len(logs) >= MIN_RECORDS:
        # The early fall bends the curve, which would be taken for noise.
        spread = max(noise(levels[len(levels) // 4 :]), noise(logs.values) / math.sqrt(width))
        if min(median(after), levels[-1]) - levels.min() <= SIGMAS * spread:
            return None
    best = int(logs.values.argmin())
    return best if best < len(logs) - 1 else None


def _fault(run: RunView, loss: Series, name: str, evaluation: Series, best: int) -> Fault | None:
    step = int(evaluation.steps[best])
    low, last = evaluation.values[[best, -1]].tolist()
    lines = [f"`{name}` was best at step {step:,}, at {figure(low)}, and has risen to {figure(last)}."]
    evidence = {"curve": name, "best_eval_loss": low, "final_eval_loss": last}
    split, stop = np.searchsorted(loss.steps, [step, evaluation.steps[-1]], side="right")
    if split == stop:
        lines.append("There is no training loss beside it, so this may also be divergence.")
        return symptom("warning", step, lines, evidence)
    if find_climb(run, loss):
        raise NotApplicable("the training loss rises too, which is reported as divergence")
    reach = max((stop - split) // 4, 1)
    then = median(loss.values[max(split - reach, 0) : max(split, 1)])
    now = median(loss.values[stop - reach : stop])
    if now >= then:
        return None
    lines.append(f"Meanwhile the training loss fell from a median of {figure(then)} to {figure(now)}.")
    evidence |= {"loss_at_best": then, "final_loss": now}
    if run.settings.get("load_best_model_at_end"):
        lines.append("`load_best_model_at_end` is set, so the best checkpoint is the one that is kept.")
        return symptom("note", step, lines, evidence)
    return symptom("warning", step, lines, evidence)
