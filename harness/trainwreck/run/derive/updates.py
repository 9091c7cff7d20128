"""What an optimizer did to the parameters between two states."""

import binascii
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trainwreck.run import format
from trainwreck.run.measurements.update import Movement, Tally, Update, WeightDecay
from trainwreck.run.model import Floats
from trainwreck.run.records.base import NAMES_KEPT
from trainwreck.run.records.state import OTHER_OPTIMIZER, State, TensorState

Pair = tuple[TensorState, TensorState]  # one tensor, earlier and now
FAR_STEPS = 20  # times the rate. In exact arithmetic, Adam stays within about 7
# Of the rate. Adam's step is about a quarter of it on pure noise, and all of it on a constant gradient.
TYPICAL_ADAM_STEP = 1 / 3
STEPS_TO_DECAY = 32
# Others may round stochastically or carry the remainder forward, so that a small step is not lost.
_ROUND_TO_NEAREST = ("torch.optim.", "bitsandbytes.", "transformers.")
_RESCALE_THEIR_DECAY = {"Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta"}
# The distance from 1 to the next value, and the smallest normal one.
_PRECISION = {
    "float16": (2.0**-10, 2.0**-14),
    "bfloat16": (2.0**-7, 2.0**-126),
    "float32": (2.0**-23, 2.0**-126),
    "float64": (2.0**-23, 2.0**-126),  # it is sampled as float32
}


def floats(packed: str | None) -> Floats:
    return format.unpack(packed or "", "<f4").astype(np.float64)


def rows_of(packed: Sequence[str | None], width: int | None = None) -> Floats:
    """Samples of one state, which are equally long. One that is missing has zeros."""
    parts = [binascii.a2b_base64(one or "", strict_mode=True) for one in packed]
    size = 4 * width if width else max(map(len, parts))
    joined = b"".join([part[:size].ljust(size, b"\0") for part in parts])
    return np.frombuffer(joined, "<f4").astype(np.float64).reshape(len(parts), -1)


def tally(tensors: Sequence[TensorState]) -> Tally:
    names = [one.name for one in tensors[:NAMES_KEPT]]
    return Tally(tensors=len(tensors), values=sum(one.size for one in tensors), names=names)


def _rate(state: State) -> float:
    return max((group.get("lr", 0.0) for group in state.groups), default=0.0)


def update_between(before: State, now: State) -> Iterator[Update]:
    """`now` is a step later, when every optimizer of the loop has had its turn."""
    earlier = {one.name: one for one in before.tensors if one.role == "trainable" and one.norm}
    fed = [one for one in now.tensors if one.role == "trainable" and one.name in earlier]
    pairs = [(earlier[one.name], one) for one in fed]
    pairs = [(then, one) for then, one in pairs if then.values and len(one.values or "") == len(then.values)]
    if not pairs or not math.isfinite(sum(one.norm or 0 for one in earlier.values())):
        return
    others = [one for one in now.tensors if one.role != "trainable" and _is_held(one)]
    yield Update(
        of_step=before.step,
        rate=_rate(before),
        fed=tally(fed),
        outside=tally([one for one in fed if one.group is None]),
        outside_moved=any(one.group is None and one.values != then.values for then, one in pairs),
        copied_values=sum(one.size for one in others if one.has_gradient),
        foreign=sum(one.role != "frozen" and not one.has_gradient for one in others),
        frozen=sum(one.role == "frozen" for one in others),
        cleared=before.cleared,
        sharded=now.sharded,
        movement=_movement([(then, one) for then, one in pairs if _is_held(one)], now, _rate(before)),
    )


def _is_held(tensor: TensorState) -> bool:
    return tensor.group not in (None, OTHER_OPTIMIZER)


def _movement(pairs: list[Pair], now: State, earlier_rate: float) -> Movement | None:
    """Each tensor counts by its size. A value with no gradient, as in most rows of an embedding, does not."""
    alike: defaultdict[tuple[int, str], list[Pair]] = defaultdict(list)
    for then, tensor in pairs:
        if then.gradient:
            alike[tensor.group or 0, tensor.dtype].append((then, tensor))
    sums: Counter[str] = Counter()
    dtypes: Counter[str] = Counter()
    peaks, predictable = [], True
    for (index, dtype), own in alike.items():
        group, gradients = now.groups[index], rows_of([then.gradient for then, _ in own])
        rate, active = group.get("lr", 0.0), gradients != 0
        peak = max(rate, group.get("initial_lr", 0), group.get("max_lr", 0))
        if not peak or not active.any():
            continue
        old, new = (rows_of([one.values for one in side]) for side in zip(*own, strict=True))
        sizes = np.array([tensor.size for _, tensor in own], float) * active.any(1)
        counted = {"all": active, "unchanged": active & (new == old)}
        if "beta1" in group and "eps" in group:
            with np.errstate(invalid="ignore"):
                far = np.abs(new - old) > FAR_STEPS * max(rate, earlier_rate)
            counted |= {"adam": np.ones_like(far), "overshot": far}
        dtypes[dtype] += int(sizes.sum())
        peaks.append(peak)
        # A warm-up that is written by hand does not say where it will end.
        predictable &= "initial_lr" in group or _rate(now) <= earlier_rate
        for name, at in (("too_coarse", peak), ("too_coarse_now", min(rate, earlier_rate))):
            steps = _step_sizes(now.optimizer or "", group, at, gradients)
            predictable &= steps is not None
            if steps is not None:
                counted[name] = active & (steps < smallest_kept(old, dtype))
        sums.update({name: int(sizes @ chosen.sum(1)) for name, chosen in counted.items()})
    if not peaks:
        return None
    return Movement(
        dtype=dtypes.most_common(1)[0][0],
        peak_rate=max(peaks),
        unchanged=sums["unchanged"] / sums["all"],
        too_coarse=sums["too_coarse"] / sums["all"] if predictable else None,
        too_coarse_now=sums["too_coarse_now"] / sums["all"] if predictable else None,
        overshot=sums["overshot"] / sums["adam"] if sums["adam"] else None,
    )


def _step_sizes(
    optimizer: str, group: Mapping[str, float], rate: float, gradients: Floats
) -> Floats | float | None:
    """How far a typical step at `rate` moves each value. None for an optimizer whose rule is not known."""
    name, momentum = optimizer.rpartition(".")[2], group.get("momentum", 0)
    if not optimizer.startswith(_ROUND_TO_NEAREST):
        return None
    if "Adam" in name:
        return rate * TYPICAL_ADAM_STEP
    return rate * np.abs(gradients) / (1 - momentum) if name == "SGD" and momentum < 1 else None


def smallest_kept(values: Floats, dtype: str) -> Floats:
    """Half the distance from each value to the next that `dtype` has."""
    epsilon, tiny = _PRECISION[dtype]
    return np.ldexp(epsilon / 4, np.frexp(np.maximum(np.abs(values), tiny))[1])


def decay_since(first: State, now: State) -> Iterator[WeightDecay]:
    groups = {index: group for index, group in enumerate(now.groups) if group.get("weight_decay")}
    if now.nth_step < STEPS_TO_DECAY or not groups:
        return
    start = {one.name: one for one in first.tensors if one.values and one.has_gradient and len(one.shape) > 1}
    decayed = [one for one in now.tensors if one.name in start and one.values and one.group in groups]
    if not decayed:
        return
    both = [start[one.name].values for one in decayed], [one.values for one in decayed]
    sizes = np.column_stack([np.abs(rows_of(side)).mean(1) for side in both])
    if (sizes := sizes[sizes[:, 0] > 0]).size and np.isfinite(sizes).all():
        is_adaptive = (now.optimizer or "").rpartition(".")[2] in _RESCALE_THEIR_DECAY
        yield WeightDecay(
            decay=max(group["weight_decay"] for group in groups.values()),
            in_gradient=is_adaptive and not next(iter(groups.values())).get("decoupled_weight_decay"),
            size=float(np.median(sizes[:, 1] / sizes[:, 0])),
        )
