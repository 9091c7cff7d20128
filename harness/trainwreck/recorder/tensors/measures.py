"""What is measured on the weights and gradients. Each measure stays on the device until the step is read."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from trainwreck.recorder.loop.trained_model import TrainedModel, layer_of, local
from trainwreck.recorder.tensors.transfer import Fetched, fetch, values_at

T = TypeVar("T")

SKETCHED_TENSORS = 8
SKETCHED_VALUES = 128
TOP_TENSORS = 3


@dataclass
class GradientNorms:
    """Before clipping, and free of any loss scale."""

    names: list[str]
    _measured: Fetched
    _copies: list[int] | None = None  # of a sharded model
    _scale: Fetched | None = None

    @functools.cached_property
    def _values(self) -> list[float]:
        measured = self._measured.value.tolist()
        if self._scale is None and self._copies is None:
            return measured
        scale = float(self._scale) if self._scale else 1.0
        pairs = zip(measured, self._copies or [1] * len(measured), strict=True)
        # A GradScaler that has skipped every step ends with a scale of 0.
        return [norm / (math.sqrt(copies) * scale or math.nan) for norm, copies in pairs]

    @functools.cached_property
    def norms(self) -> dict[str, float]:
        return dict(zip(self.names, self._values, strict=True))

    @functools.cached_property
    def total(self) -> float:
        return _norm_of(self._values)

    @property
    def arrived(self) -> bool:
        return self._measured.arrived

    def by_layer(self) -> dict[str, float]:
        layers, norm_at = _layers_of(tuple(self.names)).items(), self._values.__getitem__
        return {layer: float(f"{_norm_of(list(map(norm_at, places))):.4g}") for layer, places in layers}

    def largest(self) -> dict[str, float]:
        ranks = np.nan_to_num(self._values, nan=-1).tolist() if math.isnan(self.total) else self._values
        places = sorted(range(len(ranks)), key=ranks.__getitem__, reverse=True)[:TOP_TENSORS]
        return {self.names[place]: self._values[place] for place in places}

    def non_finite(self) -> list[str]:
        return [name for name, norm in self.norms.items() if not math.isfinite(norm)]


def _norm_of(norms: list[float]) -> float:
    return math.sqrt(sum(map(operator.mul, norms, norms)))


@functools.lru_cache(maxsize=8)
def _layers_of(names: tuple[str, ...]) -> dict[str, list[int]]:
    layers = defaultdict(list)
    for place, name in enumerate(names):
        layers[layer_of(name)].append(place)
    return layers


def gradient_norms(
    trained_model: TrainedModel,
    scale: Fetched | None,
    returned: Mapping[int, torch.Tensor | None] | None = None,
) -> GradientNorms | None:
    """Of a sharded model, this rank's share: the ranks' squares add up to the whole.

    `returned` holds the gradients by the `id` of their weights, where `torch.autograd.grad` computed them.
    """
    names, grads = [], []
    for name, weight in trained_model.trainable():
        if (grad := weight.grad if returned is None else returned.get(id(weight))) is not None:
            names.append(name)
            grads.append(grad.coalesce().values() if grad.is_sparse else grad)
    if not grads:
        return None
    copies = [_copies(grad, trained_model) for grad in grads] if trained_model.sharded else None
    narrow = any(grad.element_size() < 4 for grad in grads)  # a norm of finite fp16 values can overflow
    with torch.no_grad():
        grads = [local(grad) for grad in grads] if trained_model.sharded else grads
        norms = torch._foreach_norm(grads, 2, torch.float32 if narrow else None)
        return GradientNorms(names, stacked(norms), copies, scale)


def _copies(grad: torch.Tensor, trained_model: TrainedModel) -> int:
    """How many ranks hold the same part of this gradient."""
    if hasattr(grad, "placements"):
        return math.prod(
            grad.device_mesh.size(axis) for axis, how in enumerate(grad.placements) if how.is_replicate()
        )
    return trained_model.shard_copies or (
        torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    )


def spread_out(items: Sequence[T], count: int = SKETCHED_TENSORS) -> list[T]:
    """Neighbouring pairs from first to last, since weights come in pairs: LoRA's A and B, a weight and bias."""
    if len(items) <= count:
        return list(items)
    firsts = [pair * (len(items) - 2) // (count // 2 - 1) for pair in range(count // 2)]
    return [items[first + offset] for first in firsts for offset in (0, 1)]


def sketch(tensors: Sequence[torch.Tensor]) -> Fetched:
    """The same few values of each tensor every time: a row for each tensor."""
    with torch.no_grad():
        return stacked([values_at(one, _positions(one.numel(), one.device)) for one in tensors])


@functools.lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(np.random.default_rng(0).integers(size, size=SKETCHED_VALUES)).to(device)


def stacked(parts: Sequence[torch.Tensor]) -> Fetched:
    try:
        return fetch(torch.stack(parts), is_ours=True)
    except RuntimeError:  # they are on several devices
        home = next((part.device for part in parts if not part.is_cpu), "cpu")
        return fetch(torch.stack([part.to(home, non_blocking=True) for part in parts]), is_ours=True)


_SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], (SKETCHED_TENSORS, SKETCHED_VALUES))


def weight_sample(trained_model: TrainedModel) -> Fetched | None:
    weights = [local(weight) for _, weight in trained_model.trainable(spread_out)]
    weights = [weight for weight in weights if weight.numel() and not weight.is_meta]
    return sketch(weights) if weights else None


def checksum_of(sample: Fetched | None) -> float | None:
    """Equal on replicas that hold equal weights, close where they differ by rounding, NaN where they are."""
    if sample is None:
        return None
    with np.errstate(invalid="ignore"):  # infinities of both signs
        return float((sample.value * _SIGNS[: sample.shape[0]]).sum())


def already_unscaled(scaler: torch.amp.GradScaler | None, optimizer: torch.optim.Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer)) if scaler is not None else None
    return state is not None and state["stage"].name != "READY"
