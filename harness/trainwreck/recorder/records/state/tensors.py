"""Describes tensors, and samples a few values of each."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.loop.trained_model import TrainedModel, local
from trainwreck.recorder.tensors.measures import sketch, spread_out
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run import format
from trainwreck.run.measurements.fingerprints import SAMPLED_VALUES
from trainwreck.run.records.state import Role

SAMPLED_BUFFERS = 16
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# torch reads none of these on a module, and only the first on a tensor.
_FLAGS = ("requires_grad", "requires_grad_", "require_grad", "requires_grads", "required_grad")
_ITEMS = 64
Named = list[tuple[str, torch.Tensor]]


def readable(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The plain dense tensor behind a parameter or a gradient, or None."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return None
    plain = local(tensor.data)
    is_plain = type(plain) is torch.Tensor and plain.layout == torch.strided and not plain.is_quantized
    return plain if is_plain and plain.numel() and not plain.is_meta and not plain.is_complex() else None


def can_be_sampled(tensor: torch.Tensor) -> bool:
    return tensor.dtype in FLOATS and readable(tensor) is not None


def sampled_buffers(model: TrainedModel) -> Named:
    return spread_out([pair for pair in model.named_buffers() if can_be_sampled(pair[1])], SAMPLED_BUFFERS)


def described(name: str, tensor: torch.Tensor, role: Role | None = None) -> dict[str, Any]:
    """The first fields of a `TensorState`."""
    shape = [] if torch.nn.parameter.is_lazy(tensor) else list(local(tensor.data).shape)
    role = role or ("trainable" if tensor.requires_grad else "frozen")
    return {"name": name, "shape": shape, "dtype": str(tensor.dtype).removeprefix("torch."), "role": role}


def flags_of(owner: torch.Tensor | torch.nn.Module) -> list[str] | None:
    return [flag for flag in _FLAGS if vars(owner).get(flag) is False] or None


class Sample:
    """Of those among some named tensors that can be sampled. It stays on the device until it is `packed`."""

    def __init__(self, tensors: Iterable[tuple[str, torch.Tensor | None]]) -> None:
        plain = [(name, readable(one)) for name, one in tensors]
        found = {name: one for name, one in plain if one is not None and one.dtype in FLOATS}
        self._names = list(found)
        self._values = sketch(list(found.values())) if found else Fetched(np.zeros((0, 0)))

    def is_zero(self) -> bool:
        return not self._values.value.any()

    def packed(self, width: int = SAMPLED_VALUES, divisor: float = 1.0) -> dict[str, str]:
        with np.errstate(all="ignore"):
            rows = (self._values.value[:, :width] / divisor).astype("<f4")
        return dict(zip(self._names, map(format.pack, rows), strict=True))


def sum_of_bits(tensor: torch.Tensor) -> Fetched:
    """It wraps around in the tensor's own width: a wider sum would copy the tensor."""
    integers = _INTEGERS_BY_SIZE[tensor.element_size()]
    return fetch(tensor.view(integers).sum(dtype=integers).reshape(1), is_ours=True)


def unregistered(model: TrainedModel) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """The parameters in the modules' plain lists and dicts, by the name of that attribute."""
    for name, module in model.named_modules():
        for attribute, value in vars(module).items():
            if type(value) in (list, tuple, dict) and value and attribute not in ("_parameters", "_modules"):
                holder = f"{name}.{attribute}".lstrip(".")
                yield from ((holder, one) for one in _within(value, depth=2) if one.is_leaf)


def _within(value: object, depth: int) -> Iterator[torch.nn.Parameter]:
    if isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif isinstance(value, torch.nn.Parameter):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for item in islice(value.values() if isinstance(value, dict) else value, _ITEMS):
            yield from _within(item, depth - 1)
