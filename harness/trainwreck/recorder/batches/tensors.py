"""Finds the tensors in whatever a model is given, or gives back."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

_INTEGERS = (torch.int64, torch.int32)
_ID_NAMES = ("input_ids", "ids", "idx", "tokens", "x", "0")


def named_tensors(value: Any) -> dict[str, Any]:
    """A tensor, or the tensors at the top of a mapping or sequence, by key or position."""
    if isinstance(value, torch.Tensor):
        return {"0": value}
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items() if isinstance(item, torch.Tensor)}
    if isinstance(value, list | tuple):
        found: dict[str, Any] = {}
        for position, item in enumerate(value[:8]):
            if isinstance(item, torch.Tensor):
                found[str(position)] = item
            elif isinstance(item, Mapping):
                found |= named_tensors(item)
        return found
    return {}


def token_ids(tensors: Mapping[str, Any]) -> Any:
    candidates = (tensors[name] for name in _ID_NAMES if name in tensors)
    return next((ids for ids in candidates if ids.ndim == 2 and ids.dtype in _INTEGERS), None)


def is_integer(tensor: Any) -> bool:
    return tensor.dtype in _INTEGERS


def to_host(tensor: Any) -> NDArray[Any]:
    """Always a copy: the script may change its tensor, and sharing with numpy forbids a resize."""
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True).numpy()
