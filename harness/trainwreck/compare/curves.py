"""Where two runs' curves part, for a log, which holds nothing else."""

import numpy as np

from trainwreck.compare.noise import GROWTH, gaps
from trainwreck.compare.result import Difference, Stage
from trainwreck.compare.wording import changed, ratio, times
from trainwreck.run.model import Floats, Ints, Run, Series

# Each curve's stage, its name in a sentence, and the gap that rounding in bfloat16 stays under at first.
_CURVES: dict[str, tuple[Stage, str, float]] = {
    "loss": ("loss", "loss", 5e-3),
    "grad_norm": ("gradient", "gradient norm", 5e-2),
    "learning_rate": ("update", "learning rate", 1e-5),
    "eval_loss": ("loss", "evaluation loss", 5e-3),
}
MOST_ROUNDING = 0.1  # a log is too sparse to show whether a larger gap grew gradually
STEADY = 0.05  # how far a ratio may vary, and still be one factor
MOST_DIGITS = 9


def logged_curve(run: Run, name: str) -> Series:
    """A trainer logs means over several steps, and a recording keeps those too."""
    return run.logged.get(name) or run.curve(name)


def shared_curves(old: Run, new: Run) -> dict[str, tuple[Ints, Floats, Floats]]:
    found = {}
    for name in _CURVES:
        both = logged_curve(old, name), logged_curve(new, name)
        steps = np.intersect1d(both[0].steps, both[1].steps)
        if len(steps):
            before, after = (_on(series, steps, averaged=name == "loss") for series in both)
            found[name] = steps, before, after
    return found


def curves_difference(old: Run, new: Run) -> Difference | None:
    found = []
    for name, (steps, before, after) in shared_curves(old, new).items():
        stage, spoken, floor = _CURVES[name]
        printed = _printing_error(logged_curve(old, name).values, before)
        printed += _printing_error(logged_curve(new, name).values, after)
        with np.errstate(invalid="ignore"):
            apart = np.where(np.abs(before - after) <= printed, 0.0, gaps(before, after))
        earlier = np.maximum.accumulate(np.append(0.0, apart[:-1]))
        allowed = np.clip(GROWTH * earlier * (name != "learning_rate"), floor, max(MOST_ROUNDING, 5 * floor))
        if (apart > allowed).any():
            at = int((apart > allowed).argmax())
            message = f"The {spoken} is {changed(before[at], after[at])}."
            factor = _steady_factor(before[at:], after[at:])
            message += f"\nFrom there on it is {times(factor)}." if factor else ""
            found.append(Difference(int(steps[at]), stage, message, factor=factor))
    return min(found, key=lambda difference: difference.step, default=None)


def _on(series: Series, steps: Ints, averaged: bool) -> Floats:
    """A logged loss is the mean since the last entry, so the denser of two logs is averaged as the other was."""
    ends = np.searchsorted(series.steps, steps) + 1
    if not averaged or len(ends) == len(series):
        return series.values[ends - 1]
    interval = steps[1] - steps[0] if len(steps) > 1 else steps[0]
    starts = np.append(np.searchsorted(series.steps, steps[0] - interval, side="right"), ends[:-1])
    spans = zip(np.minimum(starts, ends - 1), ends, strict=True)
    with np.errstate(invalid="ignore"):
        return np.array([series.values[start:end].mean() for start, end in spans])


def _printing_error(logged: Floats, values: Floats) -> Floats:
    """Half of the last place, for a log that prints so many decimals, or so many significant digits."""
    finite = logged[np.isfinite(logged)][:1000].tolist()
    counts = range(2, MOST_DIGITS)
    places = next((n for n in counts if all(round(one, n) == one for one in finite)), MOST_DIGITS * 2)
    digits = next((n for n in counts if all(float(f"{one:.{n}e}") == one for one in finite)), MOST_DIGITS)
    size = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
    # A round rate such as 0.01 looks like a log of two decimals.
    by_places = np.minimum(0.5 * 10.0**-places, np.maximum(size / 100, 5e-5 * (places == 4)))
    return np.maximum(by_places, size * 0.5 * 10.0**-digits)


def _steady_factor(before: Floats, after: Floats) -> float | None:
    usable = np.isfinite(before) & np.isfinite(after) & (before != 0)
    if usable.sum() < 3:
        return None
    ratios = after[usable] / before[usable]
    factor = ratio(1.0, float(np.median(ratios)))
    is_steady = factor and abs(factor - 1) > 2 * STEADY and np.abs(ratios / factor - 1).max() < STEADY
    return factor if is_steady else None
