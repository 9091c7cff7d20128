"""The training loss has climbed from its best level, and stays up.

## What it checks

The level at the end of the run against the lowest level before it, both as medians. The rise must be far
beyond the noise, and must be 15% or more and undo a third of what was learned, or else double the loss.
A loss that triples straight after its first record counts too. A level that the loss keeps visiting and
leaving does not. Nor does a rise during which the evaluation loss improved: then the data grew harder.
In a recording, a data set whose first batches already have a higher loss than the one before is judged by itself.
A loss that tripled and is on its way down gets a warning while it is half as high again as its best.

## Why it hurts

The model is getting worse on the very data that it trains on, which overfitting never does. Past
ln(vocabulary size) it predicts worse than a uniform guess.

## Known false alarms

Without an evaluation loss, one data set that grows harder as it is read looks the same, and in a log any
curriculum does. So does a loss term whose weight is ramped up.

## The fix

Go back to a checkpoint from before the rise, and lower the learning rate or lengthen the warm-up. If the
same smooth climb comes at every rate, suspect the gradient itself, and try a single device.
"""

import math
from dataclasses import dataclass

import numpy as np

from trainwreck.detectors.base import Fault, RunView, detector
from trainwreck.detectors.symptoms.curves import (
    CURVES,
    MIN_RECORDS,
    figure,
    interval,
    need,
    on_log_scale,
    positive,
    stages,
    starting_level,
    symptom,
    training_loss,
)
from trainwreck.detectors.symptoms.stats import caution, in_blocks, median, noise, quantile
from trainwreck.run.model import Series

BLOCKS = 24  # the curve is judged as about this many medians, whatever its logging interval
END_BLOCKS = 3
SHORTEST_LATE_END = 20  # records; a briefer rise at the end of a long run is still a spike
MIN_RISE = math.log(1.15)
LARGE_RISE = math.log(2)
BLOW_UP = math.log(3)
SHARE_UNDONE = 1 / 3
RETURNING, NEARLY_NONE = 1 / 4, 1 / 20
STILL_WORSE, LEFT_SHARE = 1.5, 0.05  # times the best loss, and of the first
SIGMAS = 5
FOOT_SIGMAS = 3
STEADY = 6  # rises in a row, which noise seldom makes
FEWEST_RECORDS = 4
EPOCH_STEPS = 100  # assumed where a table counts only epochs
BATCH_NOISE = 0.5  # the relative noise assumed of one step where the records are too few to measure it


@dataclass(frozen=True)
class Climb:
    step: int  # the earliest at which the loss may have left its best level
    clear_at: int  # from which the rise is beyond doubt
    best: float
    end: float
    records: tuple[int, int]  # of how many each of the two is the median

    def __str__(self) -> str:
        levels = f"from {figure(self.best)} to {figure(self.end)}"
        return f"The training loss climbed {levels}, starting at step {self.step:,}"


@detector(*CURVES, sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    loss = training_loss(run, FEWEST_RECORDS)
    climb = find_climb(run, loss)
    if climb is None:
        need(loss, "training loss")
        return _half_recovered(run, stages(run, loss)[-1])
    lines = [f"{climb}, and has not come back.", *_what_the_figures_are(climb)]
    evidence = {"best_loss": climb.best, "final_loss": climb.end, "clear_step": climb.clear_at}
    if change := _evaluation_change(run, climb.clear_at):
        lines.append(
            f"The evaluation loss went from its best of {figure(change[0])} to {figure(change[1])} with it."
        )
        evidence |= {"best_eval_loss": change[0], "final_eval_loss": change[1]}
    vocabulary = run.settings.get("vocab_size")
    if vocabulary and climb.best < math.log(vocabulary) < climb.end:
        lines.append(f"That is worse than random guessing, whose loss is {figure(math.log(vocabulary))}.")
    return symptom("error", climb.step, lines, evidence)


def _half_recovered(run: RunView, loss: Series) -> Fault | None:
    """A decaying rate brings a loss down again, but not to where it was."""
    blocks = in_blocks(loss, width := max(round(len(loss) / BLOCKS), 1))
    ratios = blocks.values / np.minimum.accumulate(blocks.values)
    top = int(np.searchsorted(loss.steps, blocks.steps[ratios.argmax()])) + width
    climb = find_climb(run, Series(loss.steps[:top], loss.values[:top])) if top >= MIN_RECORDS else None
    end = median(loss.values[-END_BLOCKS * width :])
    if climb is None or climb.end < math.exp(BLOW_UP) * climb.best or end < STILL_WORSE * climb.best:
        return None
    # The loss of mixup, say, keeps visiting its best level, even around the peak.
    lowest = min(end, loss.values[top - width : top + width].min())
    if lowest - climb.best < LEFT_SHARE * starting_level(loss.values):
        return None
    said = f"{climb}, and has only come down to {figure(end)} since."
    evidence = {
        "best_loss": climb.best,
        "peak_loss": climb.end,
        "final_loss": end,
        "clear_step": climb.clear_at,
    }
    return symptom("warning", climb.step, [said], evidence)


def _what_the_figures_are(climb: Climb) -> list[str]:
    first, last = climb.records
    if first == last == 1:
        return []
    start = f"the median of its best {first:,} records in a row" if first > 1 else "one record"
    end = f"the median of the last {last:,}" if last > 1 else "the last record"
    return [f"The first figure is {start}, and the second is {end}."]


def find_climb(run: RunView, loss: Series) -> Climb | None:
    return next(filter(None, (_climb_within(run, stage) for stage in stages(run, loss))), None)


def _climb_within(run: RunView, loss: Series) -> Climb | None:
    if len(loss) < FEWEST_RECORDS:
        return None
    logs = on_log_scale(loss)
    width = max(round(len(loss) / BLOCKS), 1)
    end = END_BLOCKS * width
    steps_each = interval(loss) * (EPOCH_STEPS if run.settings.get("step_unit") == "epoch" else 1)
    while (climb := _climb(loss, logs, width, end, steps_each)) is None and end // 4 >= SHORTEST_LATE_END:
        end //= 4
    climb = climb or _blow_up(loss, logs)
    if climb is None:
        return None
    change = _evaluation_change(run, climb.clear_at)
    return None if change and change[1] < change[0] else climb


def _climb(loss: Series, logs: Series, width: int, end: int, steps_each: float) -> Climb | None:
    """Compares the last `end` records with the lowest of the blocks of `width` records before them."""
    blocks = in_blocks(logs, width)
    levels = blocks.values[blocks.steps <= logs.steps[-end]]
    low, last = float(levels.min()), max(end // END_BLOCKS, 1)
    now = median(logs.values[-last:])
    held = min(median(logs.values[-end:]), now)
    learned = math.exp(starting_level(logs.values)) - math.exp(low)
    undone = math.exp(now) - math.exp(low) >= SHARE_UNDONE * learned
    is_large = now - low >= (MIN_RISE if undone else LARGE_RISE)
    if not is_large or held - low <= _chance_rise(logs, width, last, steps_each):
        return None
    near_low = np.flatnonzero(levels <= low + min((held - low) / 4, 2 * noise(blocks.values)))
    first, left = np.searchsorted(logs.steps, blocks.steps[near_low[[0, -1]]])
    if quantile(logs.values[first : left + width], 0.9) >= held:
        return None
    lowest = np.searchsorted(logs.steps, blocks.steps[levels.argmin()])
    best = median(loss.values[lowest : lowest + width])
    clear = _departure(logs, left, low + max(noise(blocks.values), (held - low) / 10))
    return Climb(
        _onset(logs, clear, low), int(loss.steps[clear]), best, median(loss.values[-last:]), (width, last)
    )


def _blow_up(loss: Series, logs: Series) -> Climb | None:
    """A climb in the first few records, which leaves no block of them at the low level."""
    # The first record after a restart can be far too low.
    if len(loss) < MIN_RECORDS or loss.steps[0] > interval(loss):
        return None
    later = logs.values[len(loss) // 4 :]
    rise = quantile(later, 0.1) - logs.values[0]
    if rise < max(BLOW_UP, SIGMAS * noise(later)):
        return None
    clear = int(np.argmax(logs.values > logs.values[0] + rise / 2))
    end = loss.values[-len(loss) // 4 :]
    # The first batches of a short run may have been easy by chance, and a loss that is falling fast may yet return.
    level = median(end)
    if len(loss) < BLOCKS and level < RETURNING * loss.values.max() and loss.values[0] < NEARLY_NONE * level:
        return None
    onset = _onset(logs, clear, logs.values[0])
    return Climb(onset, int(loss.steps[clear]), float(loss.values[0]), level, (1, len(end)))


def _chance_rise(logs: Series, width: int, last: int, steps_each: float) -> float:
    if len(logs) < MIN_RECORDS:
        return SIGMAS * BATCH_NOISE / math.sqrt(steps_each)
    # The noise of blocks also holds the slow drift of the data's difficulty, which that of records misses.
    spread = max(
        noise(in_blocks(logs, width).values),
        noise(in_blocks(logs, last).values),
        noise(logs.values) / math.sqrt(last),
    )
    return SIGMAS * spread * caution(len(logs))


def _departure(logs: Series, start: int, low: float) -> int:
    """The index from which the records lie above the low level for good, by a cumulative sum."""
    excess = logs.values[start:-1] - low
    return start + int(np.cumsum(excess).argmin()) + 1


def _onset(logs: Series, clear: int, low: float) -> int:
    """Back from the record `clear` to the foot of the climb, so that a checkpoint from before it is sound."""
    at_foot = np.flatnonzero(logs.values[:clear] <= low + FOOT_SIGMAS * noise(logs.values))
    foot = int(at_foot[-1]) if len(at_foot) else 0
    rises = np.diff(logs.values) > 0
    if rises[foot : foot + STEADY].sum() == STEADY:  # the bend of a smooth curve passes for noise
        while foot and rises[foot - 1]:
            foot -= 1
    sound, risen = logs.steps[foot : foot + 2].tolist()
    # Where steps go unlogged, the rise began somewhere among them.
    return risen if risen == sound + 1 else sound


def _evaluation_change(run: RunView, step: int) -> tuple[float, float] | None:
    """The best evaluation loss up to `step`, and the last one, if that came later."""
    evaluation = positive(run.curve("eval_loss"))
    before = evaluation.until(step)
    if not 0 < len(before) < len(evaluation):
        return None
    # A good evaluation early in the climb says nothing of its end.
    if evaluation.steps[-1] < (step + run.last_step) / 2:
        return None
    return float(before.values.min()), float(evaluation.values[-1])
