"""Learning-rate curves that show a scheduler to be stepped in another unit, or at another time, than it expects."""

import numpy as np

from trainwreck.detectors.base import Fault, RunView, lines
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.update import SchedulerPace

MIN_STEPS = 32
SLOW_PACE = 0.25  # of the optimizer's
VANISHED_RATE = 1e-4  # of the peak
FULL_RATE_FACTOR = 3
SMOKE_TEST_STEPS = 16  # a shorter run is not meant to learn
LOW_PEAK = 0.5  # of the learning rate
EACH_STEP = "Call scheduler.step() after each optimizer.step()."


def misshapen(run: RunView, look: SchedulerPace) -> Fault | None:
    return _lags(run, look) or _decays_too_fast(run, look) or _late_warm_up(run) or _never_warms_up(run, look)


def _lags(run: RunView, look: SchedulerPace) -> Fault | None:
    """A schedule in epochs is as slow. What tells is that this one was made as long as the run is in steps."""
    if look.length is None or look.position is None or not run.finished:
        return None
    taken = look.step - 1 - int(run.curve("skipped").until(look.step).values.sum())
    is_as_long_as_the_run = run.last_step >= MIN_STEPS and 0.8 <= look.length / run.last_step <= 1.25
    if not is_as_long_as_the_run or look.position > SLOW_PACE * taken:
        return None
    pace = "once an epoch" if look.position or np.ptp(run.curve("learning_rate").values) else "never"
    message = lines(
        f"The schedule of {look.argument}={look.length:,.0f} counts optimizer steps, and it is stepped {pace}.",
        f"After {counted(look.step - 1, 'step')} it had advanced by {look.position:,}.",
    )
    return Fault("warning", message, EACH_STEP, 1, {"position": look.position, "length": look.length})


def _decays_too_fast(run: RunView, look: SchedulerPace) -> Fault | None:
    rates = run.curve("learning_rate")
    if look.length is not None or not look.advance or len(rates) < MIN_STEPS or not look.peak_rate:
        return None
    spent = (rates.values > 0) & (rates.values < VANISHED_RATE * rates.values.max())
    if not spent[len(spent) // 2 :].all():
        return None
    step = int(rates.steps[len(spent) - int(spent[::-1].argmin())])
    message = lines(
        f"The learning rate falls from {rates.values.max():.3g} to under a ten-thousandth of that by step {step:,}.",
        "The scheduler advances at every step, and its settings seem to be meant for epochs.",
    )
    fix = "Call scheduler.step() once an epoch, or give its step_size, milestones or gamma in steps."
    return Fault("warning", message, fix, step, {"last_rate": float(rates.values[-1])})


def _late_warm_up(run: RunView) -> Fault | None:
    rates = run.curve("learning_rate")
    first, *next_ones = rates.values[:5].tolist() or [0.0]
    if len(next_ones) < 4 or not (np.diff(next_ones) > 0).all() or first <= FULL_RATE_FACTOR * next_ones[1]:
        return None
    message = lines(
        f"The first step is taken at the full learning rate of {first:.3g}.",
        f"The warm-up begins only after it, at {next_ones[0]:.3g}.",
    )
    fix = "Set the warm-up's rate before optimizer.step(), and not after it."
    return Fault("warning", message, fix, int(rates.steps[0]), {"first_rate": first}, at="step")


def _never_warms_up(run: RunView, look: SchedulerPace) -> Fault | None:
    steps = run.settings.get("max_steps") or (run.last_step if run.finished else 0)
    if not (look.warmup and look.advance and look.position is not None) or steps < SMOKE_TEST_STEPS:
        return None
    reached = (look.position + (steps - look.step + 1) * look.advance) / look.warmup
    if reached >= 1:
        return None
    setting = "warmup_steps" if "warmup_steps" in run.settings else "num_warmup_steps"
    message = lines(
        f"The warm-up of {look.warmup:,.0f} steps is longer than the run, which has {counted(steps, 'step')}.",
        f"The learning rate only reaches {reached:.1%} of the one that you set.",
    )
    return Fault(
        "warning" if reached <= LOW_PEAK else "note",
        message,
        f"Set {setting} to about {max(steps // 10, 1):,}, a tenth of the run.",
        run.first_step,
        {"warmup": look.warmup, "reached": reached},
        setting=setting,
    )
