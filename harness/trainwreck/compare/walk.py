"""Goes along two recorded runs, step by step and stage by stage, to the first difference."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from trainwreck.compare import gradients, updates
from trainwreck.compare.data import data_difference
from trainwreck.compare.losses import forward_difference, loss_difference
from trainwreck.compare.noise import GROWTH, Noise
from trainwreck.compare.result import Difference
from trainwreck.compare.side import Side
from trainwreck.compare.step import Step
from trainwreck.compare.weights import weights_difference
from trainwreck.run.model import Ints

SUSPECT_MOVE = 0.05  # of the checksum's usual move
_CHECKS = (data_difference, forward_difference, loss_difference, *gradients.CHECKS, *updates.CHECKS)


def first_difference(old: Side, new: Side, noise: Noise, dtypes_count: bool = True) -> Difference | None:
    steps = np.intersect1d(old.steps, new.steps)
    if found := weights_difference(Step(int(steps[0]), old, new, noise), dtypes_count):
        return found
    odd_update = None  # a step whose checksum moved oddly, which is too coarse a sign to stand alone
    for number in _worth_a_look(old, new, steps).tolist():
        step = Step(number, old, new, noise)
        if _difference(step) and (found := _difference(replace(step, thorough=True))):
            is_consequence = odd_update == number - 1 and found.stage in ("forward", "loss")
            return Difference(number - 1, "update", updates.BY_CHECKSUM) if is_consequence else found
        _, gap = step.checksum_gap
        if gap > max(SUSPECT_MOVE, GROWTH * noise.largest["checksum"]) and not step.tensors:
            odd_update = number
        noise.accept("checksum", min(gap, 1.0))
        noise.end_step(number)
    return None


def _first(checks: Iterable[Callable[[Step], Difference | None]], step: Step) -> Difference | None:
    return next(filter(None, (check(step) for check in checks)), None)


def _difference(step: Step) -> Difference | None:
    """One in the loss is followed by what it does to the gradient."""
    found = _first(_CHECKS, step)
    if found and found.stage == "loss" and (effect := _first(gradients.CHECKS, step)):
        return replace(found, message="\n".join([found.message, effect.message.split("\n")[0]]))
    return found


def _worth_a_look(old: Side, new: Side, steps: Ints) -> Ints:
    """Leaves out the steps that agree bit for bit, which in a long run may be nearly all."""
    differs = np.isin(steps, [steps[0], *old.fingerprinted_steps, *new.fingerprinted_steps])
    for curve in ("loss", "grad_norm", "learning_rate", "checksum"):
        before, after = old.along(curve, steps), new.along(curve, steps)
        differs |= (before != after) & ~(np.isnan(before) & np.isnan(after))
    return steps[differs]
