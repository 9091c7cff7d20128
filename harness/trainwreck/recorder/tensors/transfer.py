"""Brings tensors to the host together, since each read from a device makes the host wait for all its work.

`fetch` only sets a copy aside. The first `value` that is asked for reads everything that was set aside, at once.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

MAX_WAITING = 4096  # a loop may call its model for ever, and never take the step at which these are read
_NUMPY_TYPES = {
    torch.bool: np.bool_,
    torch.uint8: np.uint8,
    torch.int8: np.int8,
    torch.int16: np.int16,
    torch.int32: np.int32,
    torch.int64: np.int64,
    torch.float32: np.float32,
    torch.float64: np.float64,
}


class Fetched:
    """A tensor's values as they were when it was fetched."""

    __slots__ = ("_array", "_tensor", "shape")

    def __init__(self, array: NDArray[Any] | None, tensor: Any = None) -> None:
        self._array, self._tensor = array, tensor
        self.shape: tuple[int, ...] = tuple(tensor.shape) if array is None else array.shape

    @property
    def arrived(self) -> bool:
        """Whether `value` costs nothing."""
        return self._array is not None

    @property
    def value(self) -> NDArray[Any]:
        if self._array is None:
            _read(self)
        assert self._array is not None
        return self._array

    def __float__(self) -> float:
        return float(self.value.item())


_waiting: deque[Fetched] = deque()


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def fetch(tensor: torch.Tensor | float | Sequence[int], is_ours: bool = False) -> Fetched:
    """Also takes a number, for settings such as a learning rate that may be either.

    A tensor that `is_ours` cannot change, and needs no copy.
    """
    if not isinstance(tensor, torch.Tensor):
        return Fetched(np.asarray(tensor))
    if tensor.requires_grad:
        tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.dtype not in _NUMPY_TYPES:
        tensor, is_ours = tensor.float(), True
    # A copy on the host too: a tensor that has shared its memory with numpy can never be resized again.
    tensor = tensor.contiguous() if is_ours else tensor.clone(memory_format=torch.contiguous_format)
    if is_on_host(tensor):
        return Fetched(tensor.numpy())
    fetched = Fetched(None, tensor)
    _waiting.append(fetched)
    if len(_waiting) >= MAX_WAITING:
        _read(fetched)
    return fetched


def fetch_some(tensor: torch.Tensor, about: int) -> Fetched:
    """Evenly spread values. The stride is odd, so that it does not keep to one column."""
    return fetch(every_nth(tensor.detach(), tensor.numel() // about | 1))


def every_nth(tensor: torch.Tensor, stride: int) -> torch.Tensor:
    if tensor.is_contiguous():
        return tensor.view(-1)[::stride]
    return values_at(tensor, torch.arange(0, tensor.numel(), stride, device=tensor.device))


def values_at(tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """As `torch.take`, which MPS lacks. The tensor is not copied, whatever its strides."""
    if tensor.is_contiguous():
        if tensor.is_floating_point() and positions.ndim == 1:  # faster, but not for every integer dtype
            return tensor.view(-1).index_select(0, positions)
        return tensor.view(-1)[positions]
    index = []
    for size in reversed(tensor.shape):
        index.append(positions % size)
        positions = positions // size
    return tensor[tuple(reversed(index))]


def to_host(tensor: torch.Tensor) -> NDArray[Any]:
    """Read now. Only for the steps that are not ordinary: the first few, a probe, a NaN."""
    return fetch(tensor).value


def _read(wanted: Fetched) -> None:
    unread = {wanted: wanted._tensor}
    try:
        while True:  # `popleft` is atomic, and another thread may be reading too
            other = _waiting.popleft()
            unread[other] = other._tensor
    except IndexError:
        unread = {fetched: tensor for fetched, tensor in unread.items() if tensor is not None}
    if not unread:
        return
    device = next(iter(unread.values())).device
    # A contiguous tensor of one value may have any stride, and a view of its bytes needs a stride of 1.
    flat = (tensor.as_strided((tensor.numel(),), (1,)) for tensor in unread.values())
    parts = [tensor.view(torch.uint8).to(device) for tensor in flat]
    content, offset = torch.cat(parts).cpu().numpy(), 0
    for fetched, tensor in unread.items():
        part = content[offset : offset + tensor.nbytes].copy()
        fetched._array, fetched._tensor = part.view(_NUMPY_TYPES[tensor.dtype]).reshape(fetched.shape), None
        offset += len(part)
