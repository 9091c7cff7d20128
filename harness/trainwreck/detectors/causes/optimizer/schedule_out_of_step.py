"""**What it checks.** The learning-rate schedule lasts as long as the run, and gets going. The recorder reads how far
the scheduler advances in one optimizer step, and the length that it was built for. A schedule that advances several
times a step is sound if it was made that much longer. A plain loop does not say how long it will run, so there the
finding is a note that names the step at which the schedule will end, and a warning once the run has gone past it.
It also reports a schedule in steps that advances once an epoch or never, a schedule in epochs that decays to nothing
because it advances at every step, a warm-up that begins only after a first step at the full rate, and a warm-up
that is longer than the run.

**Why it hurts.** After its end a linear schedule stays at zero, so the rest of the run changes nothing, and a cosine
climbs again. The warm-up is cut short by the same factor. A scheduler that went through `accelerator.prepare`
advances once for each rank, and one that is stepped with every micro-batch once for each of those.

**Known false alarms.** A `CosineAnnealingLR` that is left to cycle on purpose. A rate that is set by hand, or by a
scheduler that does not use `LRScheduler.step`, is checked only for being zero throughout and for its warm-up.

**Fix.** Step the scheduler once for each optimizer step, and give it the run's number of optimizer steps. With
accelerate, keep it out of `prepare`, or multiply its lengths by `accelerator.num_processes`.
"""

import math

import numpy as np

from trainwreck.detectors.base import TWO_STEPS, Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.causes.optimizer.schedule_shapes import EACH_STEP, misshapen
from trainwreck.detectors.symptoms.zero_lr import find_idle_steps
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.update import SchedulerPace
from trainwreck.run.records.progress import End
from trainwreck.run.records.settings import Settings

OVERRUN = 0.1  # of the steps up to the schedule's end. Rounding an epoch's steps down overruns by less.
MIN_STEPS = 3
SPENT_RATE = 0.01  # of the peak


@detector(Settings, SchedulerPace, End, at="scheduler, optimizer", warned="lr_scheduler.step")
def check(run: RunView) -> Fault | None:
    looks = run.on_first_rank(SchedulerPace)
    if not looks:
        raise NotChecked("It needs two steps.", TWO_STEPS)
    if fault := _never_starts(run, looks[-1]) or misshapen(run, looks[-1]):
        return fault
    skipped = run.curve("skipped")
    applied = [event for event in looks if not skipped.at(event.step - 1)]
    moving = [event for event in applied if event.advance]
    if not moving or any(event.position is None or event.advance == 0 for event in applied):
        raise NotApplicable("No scheduler was seen to advance at every step.")
    look = moving[-1]
    advance, end = look.advance or 0, _end_of(run, look)
    if end is None:
        return None
    steps = max(run.last_step, run.settings.get("max_steps", 0))
    overruns = steps - end + 1 >= max(MIN_STEPS, OVERRUN * end)
    if advance == 1 and not (overruns and _is_spent(run, end)):
        return None
    if not overruns and (run.finished or "max_steps" in run.settings):
        return None

    why, fix = _why_and_fix(run, look)
    length = f" of {look.argument}={look.length:,}" if look.length is not None else ""
    effect = f"The schedule{length} ends after step {end - 1:,}"
    effect += (
        f", and the run goes on to step {steps:,}."
        if overruns
        else ". That is right only if the run does too."
    )
    step = applied[0].step if advance > 1 else min(end, run.last_step)
    evidence = {"advance": advance, "length": look.length, "last_scheduled_step": end - 1}
    return Fault("warning" if overruns else "note", lines(effect, why), fix, step, evidence)


def _never_starts(run: RunView, look: SchedulerPace) -> Fault | None:
    rates = run.curve("learning_rate")
    taken = len(rates) - int(run.curve("skipped").values.sum())
    if np.any(rates.values != 0) or not len(rates):
        return None
    if taken < MIN_STEPS:
        raise NotChecked(
            "The learning rate has been 0 so far, as it may be in a warm-up.", "Train for longer."
        )
    if not look.peak_rate:
        why = "The optimizer was given a learning rate of 0."
        fix = "Give the optimizer a learning rate above 0."
    elif look.length is not None and (look.position or 0) >= look.length:
        why = "The schedule had ended before the run began."
        fix = "Build a new schedule for the steps that remain."
    elif not look.advance:
        why, fix = "The scheduler stays at the start of its warm-up, since it is not stepped.", EACH_STEP
    else:
        return None
    message = lines(f"The learning rate is 0 at each of the run's {counted(len(rates), 'step')}.", why)
    return Fault("error", message, fix, int(rates.steps[0]), {"advance": look.advance or 0})


def _end_of(run: RunView, look: SchedulerPace) -> int | None:
    """The first step that the schedule does not cover."""
    if look.length is not None and look.position is not None and look.advance:
        return max(look.step + math.ceil((look.length - look.position) / look.advance), 1)
    idle = find_idle_steps(run)
    return idle[0] if idle and idle[1] == run.last_step else None


def _is_spent(run: RunView, end: int) -> bool:
    """A schedule that settles on a floor may be shorter than the run on purpose."""
    rates = run.curve("learning_rate")
    rate = rates.at(end)
    return rate is not None and rate <= SPENT_RATE * rates.values.max()


def _why_and_fix(run: RunView, look: SchedulerPace) -> tuple[str | None, str]:
    advance, ranks = look.advance, run.settings["world_size"]
    if advance == 1:
        argument = look.argument or "the schedule's length"
        return None, f"Set {argument} to the number of optimizer steps in the whole run, and not of epochs."
    pace = f"It advances {advance:,} times in each optimizer step"
    if advance == ranks:
        return (
            f"{pace}, once for each rank, as a scheduler from accelerator.prepare does.",
            "Keep the scheduler out of accelerator.prepare, or multiply its lengths by accelerator.num_processes.",
        )
    each = ", once for each micro-batch" if advance == look.passes else ""
    return f"{pace}{each}.", "Call scheduler.step() once, and only where optimizer.step() is called."
