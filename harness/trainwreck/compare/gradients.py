"""The fifth stage: the gradient's size before clipping, and its direction."""

import math
from collections.abc import Iterable

import numpy as np

from trainwreck.compare.noise import gaps
from trainwreck.compare.result import Difference
from trainwreck.compare.step import Step, paired
from trainwreck.compare.wording import changed, listed, ratio, share, times
from trainwreck.run.model import Floats

Norms = Iterable[tuple[float, float]]  # the old and the new one, of each layer or tensor
STORED_ROUNDING = 1e-3  # a layer's norm is kept to four digits


def _other_weights(step: Step) -> Difference | None:
    old, new = step.old, step.new
    if old.trainable_values == new.trainable_values or None in (old.trainable_values, new.trainable_values):
        return None
    if step.number != max(old.steps[0], new.steps[0]) or old.shards != new.shards:
        return None
    counts = f"{new.trainable_values:,} values in the new run and {old.trainable_values:,} in the old"
    lines, named = [f"Other weights are trainable: {counts}."], []
    for own, other in ((old, new), (new, old)):
        extra = [name for name in own.tensors(step.number) if name not in step.tensors]
        if extra and other.samples_every_tensor(step.number):
            lines.append(f"Only the {own.which} run trains {listed(extra)}.")
            named += extra
    return step.differs("gradient", *lines, layers=named)


def _size(step: Step) -> Difference | None:
    norms, noise, number = step.figures("grad_norm"), step.noise, step.number
    if not norms or not any(map(math.isfinite, norms)):
        return None
    # In a step with fewer micro-batches than the last, as at an epoch's end, the norm is taken after clipping.
    if any(side.micro_batches(number) < side.micro_batches(number - 1) for side in (step.old, step.new)):
        return None
    allowed = noise.allowed("gradient", "forward")
    cushion = math.sqrt(noise.floor("gradient")) * min(filter(math.isfinite, norms))
    by_layer = paired(step.old.layer_norms(number), step.new.layer_norms(number))
    by_tensor = {name: (was.norm or 0.0, now.norm or 0.0) for name, (was, now) in step.tensors.items()}
    layer_gap, tensor_gap = (
        _gaps_of(parts.values(), cushion).max(initial=0) for parts in (by_layer, by_tensor)
    )
    if noise.accept("gradient", max(float(gaps(*norms)), layer_gap - STORED_ROUNDING, tensor_gap), allowed):
        return None

    kind, parts = ("tensors", by_tensor) if tensor_gap > allowed or not by_layer else ("layers", by_layer)
    names = [name for name, own in parts.items() if _stands_out(own, allowed, cushion)]
    factor = _common_factor([parts[name] for name in names], allowed, cushion)
    lines = [f"The gradient norm is {changed(*norms)}."]
    if factor and _common_factor(parts.values(), allowed, cushion):
        return step.differs("gradient", f"Every gradient is {times(factor)}.", *lines, factor=factor)
    if not math.isfinite(sum(norms)):
        names = [name for name, own in parts.items() if not math.isfinite(sum(own))]
    if names:
        lines.append(f"It differs in {len(names):,} of {len(parts):,} {kind}: {listed(names)}.")
        for index, which in enumerate(("old", "new")):
            if not any(parts[name][index] for name in names):
                lines.append(f"Those get no gradient in the {which} run.")
        lines += [f"Their gradients are {times(factor)}."] if factor else []
    return step.differs("gradient", *lines, layers=names, factor=factor)


def _stands_out(norms: tuple[float, float], allowed: float, cushion: float) -> bool:
    """Once a difference is established, a small tensor is named for a gap that is large for its size."""
    return bool(gaps(*norms, cushion) > (allowed / 100 if gaps(*norms) > 0.5 else allowed))


def _gaps_of(norms: Norms, cushion: float) -> Floats:
    """The cushion is for gradients that are 0 in exact arithmetic, such as that of a key's bias."""
    old, new = np.array(list(norms)).reshape(-1, 2).T
    return gaps(old, new, cushion)


def _common_factor(norms: Norms, allowed: float, cushion: float) -> float | None:
    old, new = np.array(list(norms)).reshape(-1, 2).T
    factor = ratio(math.hypot(*old), math.hypot(*new))
    fits = factor and gaps(old, new / factor, cushion / 10).max() <= min(allowed, 0.1) + STORED_ROUNDING
    return factor if fits else None


def _as_logged(step: Step) -> Difference | None:
    """A trainer takes its norm as it clips, and so after whatever is done to the gradient since the backward pass."""
    norms = step.figures("logged_norm")
    if not norms or gaps(*norms) <= step.noise.allowed("gradient", "forward"):
        return None
    message = f"As the trainer clips it, the gradient's norm is {changed(*norms)}."
    return step.differs("gradient", message, factor=ratio(*norms))


def applied_gradients(step: Step) -> list[Floats]:
    """Of each run, the sampled values as its optimizer got them, with a row for each tensor."""
    return [np.array([pair[index].gradient for pair in step.tensors.values()]) for index in (0, 1)]


def _direction(step: Step) -> Difference | None:
    old, new = applied_gradients(step)
    sizes = float(np.linalg.norm(old)), float(np.linalg.norm(new))
    if not all(0 < size < math.inf for size in sizes):
        return None
    distances = np.linalg.norm(old / sizes[0] - new / sizes[1], axis=1)
    gap = float(np.linalg.norm(distances))
    if step.noise.accept("direction", gap, step.noise.allowed("direction", "gradient", "forward")):
        return None
    ranked = sorted(zip(distances.tolist(), step.tensors, strict=True), reverse=True)
    names = [name for distance, name in ranked if distance > ranked[0][0] / 10]
    turned = (
        f"The gradient has the same size and points another way: its sampled values differ by {share(gap)}."
    )
    return step.differs("gradient", turned, f"Most of that is in {listed(names)}.", layers=names)


CHECKS = (_other_weights, _size, _as_logged, _direction)
