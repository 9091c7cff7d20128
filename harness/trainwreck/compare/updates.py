"""The last stage: what clipping and the optimizer make of the gradient."""

import math
from collections.abc import Collection

import numpy as np

from trainwreck.compare.gradients import applied_gradients
from trainwreck.compare.noise import GROWTH, SPACING, gaps, is_narrow
from trainwreck.compare.result import Difference
from trainwreck.compare.side import TensorStep
from trainwreck.compare.step import Step, paired
from trainwreck.compare.wording import changed, listed, ratio, share, times
from trainwreck.run.model import Floats

RATE_ROUNDING = 1e-5
NARROW_STATE = 0.05  # what an optimizer's own state rounds away, where it is as narrow as the weights
FEWEST_MOVED = 4  # sampled values of a tensor
MOSTLY = 0.5
CLEAR_MOVE = 1e-3  # of the checksum's usual move
BY_CHECKSUM = (
    "The gradient's norm and the highest learning rate agree, and a sample of the weights moves differently.\n"
    "Look at the optimizer's state, at the settings of each parameter group, and at clipping."
)


def _rate(step: Step) -> Difference | None:
    rates = step.figures("learning_rate")
    if not rates or gaps(*rates) <= RATE_ROUNDING:
        return None
    factor = ratio(*rates)
    size = f": {times(factor)}" if factor else ""
    return step.differs("update", f"The learning rate is {changed(*rates)}{size}.", factor=factor)


def _rates_of_the_groups(step: Step) -> Difference | None:
    both = paired(step.old.rates(step.number), step.new.rates(step.number))
    names = [name for name, rates in both.items() if gaps(*rates) > RATE_ROUNDING]
    if not names:
        return None
    names = [name for name in names if both[name] == both[names[0]]]
    message = f"The learning rate of {listed(names)} is {changed(*both[names[0]])}."
    return step.differs("update", message, layers=names, factor=ratio(*both[names[0]]))


def _checksum(step: Step) -> Difference | None:
    """Where no tensors were sampled."""
    distance, gap = step.checksum_gap
    is_clear = step.noise.exact and distance > step.checksum_rounding and gap > CLEAR_MOVE
    return step.differs("update", BY_CHECKSUM) if is_clear and not step.tensors else None


def _clipping(step: Step) -> Difference | None:
    before, after = (float(np.linalg.norm(values)) for values in applied_gradients(step))
    allowed = step.noise.allowed("direction", "gradient")
    if not math.isfinite(before + after) or gaps(before, after) <= allowed:
        return None
    factor = ratio(before, after)
    got = f"the new run's is {times(factor)}" if factor else f"the {'old' if after else 'new'} run's is gone"
    message = f"The gradients agree after the backward pass. At `optimizer.step`, {got}."
    return step.differs("update", message, "Look at clipping, and at `zero_grad`.", factor=factor)


def _movement(step: Step) -> Difference | None:
    tensors, dtype = step.tensors, step.weight_dtype
    if not tensors:
        return None
    allowed = max(step.noise.allowed("update", "gradient", "direction"), NARROW_STATE * is_narrow(dtype))
    found = {name: _update_gap(*pair, SPACING[dtype]) for name, pair in tensors.items()}
    # Adam makes a whole step of a gradient that is all rounding.
    names = [name for name in found if found[name] > max(allowed, GROWTH * _gradient_gap(*tensors[name]))]
    if not names:
        step.noise.accept("update", float(np.median(np.nan_to_num(list(found.values()), posinf=0))))
        return _lost(step)
    some = f"{len(names):,} of {len(tensors):,} tensors ({listed(names)})"
    where = "every tensor" if len(names) == len(tensors) else some
    how, factor = _how_they_move(*_moves(step, names))
    message = f"The gradient and the learning rate agree. In {where}, {how}."
    return step.differs("update", message, layers=names, factor=factor)


def _moves(step: Step, names: Collection[str]) -> list[Floats]:
    return [np.concatenate([step.tensors[name][index].moved for name in names]) for index in (0, 1)]


def _how_they_move(old: Floats, new: Floats) -> tuple[str, float | None]:
    """With the factor, where one explains it."""
    if not np.isfinite([old, new]).all():
        return f"the {'new' if np.isfinite(old).all() else 'old'} run's weights become NaN or infinite", None
    if not (old.any() and new.any()):
        return f"the {'new' if old.any() else 'old'} run's weights do not move", None
    distance, factor = np.linalg.norm(old - new), float(old @ new / (old @ old))
    if np.linalg.norm(old * factor - new) < 0.1 * distance:
        return f"the update is {times(factor)}", factor
    return f"the update differs by {share(float(distance / np.linalg.norm(old)))}", None


def _lost(step: Step) -> Difference | None:
    """Each such update is within the weight's rounding, and together they are the training."""
    old, new = (moves != 0 for moves in _moves(step, step.tensors))
    for side, own, other in ((step.old, old, new), (step.new, new, old)):
        lost = float((other & ~own).sum() / max(other.sum(), 1))
        if step.old.weight_dtypes != step.new.weight_dtypes and lost > MOSTLY:
            return step.differs(
                "update",
                f"Of the sampled weights that move in the other run, {share(lost)} stay still in the {side.which} one.",
                f"Its updates round away in {listed(side.weight_dtypes)}.",
            )
    return None


def _update_gap(old: TensorStep, new: TensorStep, spacing: float) -> float:
    """The median over the values that moved, less what the weight itself rounds away."""
    before, after = old.moved, new.moved
    if np.isfinite(before).all() != np.isfinite(after).all():
        return math.inf
    moved = np.isfinite(before) & np.isfinite(after) & ((before != 0) | (after != 0))
    if moved.sum() < FEWEST_MOVED:
        return 0.0
    before, after = before[moved], after[moved]
    rounding = 2 * spacing * np.maximum(np.abs(old.after), np.abs(old.before))[moved]
    excess = np.maximum(np.abs(before - after) - rounding, 0)
    return float(np.median(excess / np.maximum(np.abs(before), np.abs(after))))


def _gradient_gap(old: TensorStep, new: TensorStep) -> float:
    present = (old.gradient != 0) | (new.gradient != 0)
    return float(np.median(gaps(old.gradient, new.gradient)[present])) if present.any() else 0.0


CHECKS = (_rate, _rates_of_the_groups, _checksum, _clipping, _movement)
