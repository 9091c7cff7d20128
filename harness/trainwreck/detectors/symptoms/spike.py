"""The training loss jumped far above its recent level.

## What it checks

Each record against the median of the 20 before it, and the same for means of 4, 16 and more records,
which finds broad spikes in a noisy curve. A spike doubles the loss, and is beyond what the upper tail of
the run's own noise reaches in a run of this length. A rise by half counts if it is twice as far beyond.
A brief jump does not count where 3% of the records near it jump likewise, unless the rest are smooth.
A jump that never comes back is reported as `divergence` once that is clear. In a recording, a jump of
one step that stays below the run's first loss is a note.

## Why it hurts

A spike is a bad batch or an unstable optimizer. Its large gradient stays in Adam's moments for hundreds
of steps, and the model may settle at a worse level than it had.

## Known false alarms

A rare batch that is hard but sound, and in a log a planned change of data. In the other direction, a log
that averages many steps in each record hides a short spike.

## The fix

Look at the batch. Remove or repair the rows that hold its loss. If the loss rose on every row, lower the
learning rate, lengthen the warm-up, or lower Adam's beta2.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainwreck.detectors.base import Fault, NotApplicable, RunView, Severity, detector
from trainwreck.detectors.symptoms.curves import (
    CURVES,
    MIN_RECORDS,
    figure,
    on_log_scale,
    positive,
    stages,
    starting_level,
    symptom,
    training_loss,
)
from trainwreck.detectors.symptoms.divergence import find_climb
from trainwreck.detectors.symptoms.stats import median, noise, tail_limit, trailing_median
from trainwreck.detectors.wording import listed
from trainwreck.run.model import Floats, Series

WINDOW = 20
MIN_BEFORE = 4  # records that a level needs
SMALL_JUMP = math.log(1.5)
LARGE_JUMP = math.log(2)
NEIGHBOURS = 200  # records on each side whose noise a jump is held against
BRIEF = 3  # records
ALIKE = 0.4  # of a jump's height
COMMON_SHARE = 0.03
FEW_SHARE = 0.1
TOWERING = 12  # times the noise between records
COARSER = 4
MAX_JUMPS = 200  # examined at each width, highest first


@dataclass(frozen=True)
class Spike:
    step: int
    back_at: float  # the step at which the loss was down again; infinite if it never was


@detector(*CURVES, sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    loss = training_loss(run)
    spikes = [spike for stage in stages(run, loss) for spike in _find_spikes(stage)]
    if not spikes:
        return None
    if climb := find_climb(run, loss):
        spikes = [spike for spike in spikes if spike.back_at < math.inf]
        if not spikes:
            raise NotApplicable(f"the rise from step {climb.step:,} is reported as divergence")
    return _fault(run, loss, spikes)


def _find_spikes(loss: Series) -> list[Spike]:
    """In step order. One seen at several widths is given once, as the finest width saw it."""
    logs, bare = on_log_scale(loss), Series(loss.steps, np.log(loss.values))
    spikes: list[Spike] = []
    width = 1
    while len(logs) // width >= MIN_RECORDS:
        for new in _spikes_among(_means(logs, width), _means(bare, width).values, draws=len(logs)):
            if not any(new.step <= old.back_at and old.step <= new.back_at for old in spikes):
                spikes.append(new)
        width *= COARSER
    return sorted(spikes, key=lambda spike: spike.step)


def _means(logs: Series, width: int) -> Series:
    first = len(logs) % width
    return Series(logs.steps[first::width], logs.values[first:].reshape(-1, width).mean(axis=1))


def _spikes_among(logs: Series, bare: Floats, draws: int) -> Iterator[Spike]:
    """The floor in `logs` hides how noisy a loss near zero is, so a jump must stand out in `bare` too."""
    levels = trailing_median(logs.values, WINDOW)
    jumps = logs.values - levels
    unseen = MIN_BEFORE + np.flatnonzero(jumps[MIN_BEFORE:] >= SMALL_JUMP)
    bare_jumps = bare - trailing_median(bare, WINDOW) if len(unseen) else bare
    for _ in range(MAX_JUMPS):
        if not len(unseen):
            return
        peak = int(unseen[jumps[unseen].argmax()])
        jump = float(jumps[peak])
        down = logs.values <= levels[peak] + min(jump / 2, SMALL_JUMP)
        start = peak - int(down[peak::-1].argmax()) + 1
        stop = peak + int(down[peak:].argmax()) if down[peak:].any() else len(logs)
        unseen = unseen[(unseen < start) | (unseen >= stop)]
        # The spike lifts the trailing median, so the window after it would overstate the noise.
        calm_from = stop + WINDOW if stop - start > WINDOW // 4 else stop
        around = np.r_[max(start - NEIGHBOURS, 1) : start, calm_from : min(calm_from + NEIGHBOURS, len(logs))]
        if start < MIN_BEFORE:
            continue
        if stop - start > BRIEF or not _towers(jump, jumps[around], bare[around]):
            if stop - start <= BRIEF and _is_commonplace(jump, jumps[around]):
                continue
            limit = tail_limit(jumps[around], draws) * (1 if jump >= LARGE_JUMP else 2)
            if jump <= limit or bare_jumps[peak] <= tail_limit(bare_jumps[around], draws):
                continue
        yield Spike(int(logs.steps[start]), int(logs.steps[stop]) if stop < len(logs) else math.inf)


def _towers(jump: float, around: Floats, bare: Floats) -> bool:
    """In a curve that is otherwise smooth, a few spikes are not each other's noise."""
    if jump < LARGE_JUMP or len(around) < WINDOW or np.mean(around >= ALIKE * jump) > FEW_SHARE:
        return False
    return jump > TOWERING * noise(bare)


def _is_commonplace(jump: float, around: Floats) -> bool:
    """Small batches of a nearly solved task are either all right or costly: two kinds of record, no tail."""
    alike = np.count_nonzero(around >= ALIKE * jump)
    return bool(alike >= max(COMMON_SHARE * len(around), 2))


def _is_one_hard_batch(run: RunView, loss: Series, spike: Spike) -> bool:
    """It cost less than the untrained model paid, and left no trace. A log's record may stand for many steps."""
    is_single = bool(run.ranks) and spike.back_at == spike.step + 1
    return is_single and (loss.at(spike.step) or math.inf) < starting_level(loss.values)


def _uncounted_peaks(loss: Series, spikes: list[Spike], rise: float) -> list[int]:
    """The steps that look like spikes on a chart, as they stand `rise` above both neighbours."""
    values = loss.values
    peaks = loss.steps[1:-1][values[1:-1] - np.maximum(values[:-2], values[2:]) >= rise]
    for spike in spikes:
        peaks = peaks[(peaks < spike.step) | (peaks >= spike.back_at)]
    return peaks.tolist()


def _fault(run: RunView, loss: Series, spikes: list[Spike]) -> Fault:
    first = spikes[0]
    start, stop = np.searchsorted(loss.steps, [first.step, first.back_at])
    peak = start + int(loss.values[start:stop].argmax())
    level, height = median(loss.values[max(start - WINDOW, 0) : start]), float(loss.values[peak])
    outcome = f"was down again at step {first.back_at:,}" if stop < len(loss) else "has not come down yet"
    lines = [
        f"The loss jumped from {figure(loss.values[start - 1])} at step {loss.steps[start - 1]:,} "
        f"to {figure(height)} at step {loss.steps[peak]:,}, and {outcome}.",
        f"The median of the {min(start, WINDOW)} records before the jump is {figure(level)}.",
    ]
    steps = [spike.step for spike in spikes]
    evidence = {
        "usual_loss": level,
        "peak_loss": height,
        "step_before": int(loss.steps[start - 1]),
        "peak_step": int(loss.steps[peak]),
        "spike_steps": steps,
    }
    norms = positive(run.curve("grad_norm"))
    begin, end = np.searchsorted(norms.steps, [first.step, first.back_at])
    if 0 < begin < end:
        usual = median(norms.values[max(begin - WINDOW, 0) : begin])
        largest = float(norms.values[begin:end].max())
        lines.append(
            f"The gradient norm reached {figure(largest)}, against a median of {figure(usual)} before."
        )
        evidence |= {"usual_grad_norm": usual, "peak_grad_norm": largest}
    if len(steps) > 1:
        lines.append(f"It also spikes at {listed('step', steps[1:])}.")
    if alike := _uncounted_peaks(loss, spikes, ALIKE * (height - level)):
        lines.append(
            f"It peaks at {listed('step', alike)} too, but not far enough beyond its noise there to count."
        )
    severity: Severity = "note" if all(_is_one_hard_batch(run, loss, one) for one in spikes) else "warning"
    return symptom(severity, first.step, lines, evidence)
