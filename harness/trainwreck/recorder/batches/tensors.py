"""Finds the tensors in whatever a model is given, or gives back."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.tensors.transfer import Fetched, every_nth, fetch

_INTEGERS = (torch.int64, torch.int32)
_ID_NAMES = ("input_ids", "ids", "idx", "tokens", "x", "0")
_FINGERPRINT_VALUES = 32
_BFLOAT16_BITS = 16


def named_tensors(value: object) -> dict[str, Any]:
    """A tensor, or the tensors at the top of a mapping or sequence, by key or position."""
    if isinstance(value, torch.Tensor):
        return {"0": value}
    if isinstance(value, list | tuple):
        found: dict[str, Any] = {}
        for position, item in enumerate(value[:8]):
            if isinstance(item, torch.Tensor):
                found[str(position)] = item
            elif isinstance(item, Mapping):
                found |= named_tensors(item)
        return found
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items() if isinstance(item, torch.Tensor)}
    return {}


def token_ids(tensors: Mapping[str, torch.Tensor]) -> Any:
    for name in _ID_NAMES:
        if (ids := tensors.get(name)) is not None and ids.ndim == 2 and ids.dtype in _INTEGERS:
            return ids
    return None


def is_integer(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _INTEGERS


@dataclass
class Fed:
    """A batch's tensors, as far as the recorder reads them. They may still be on their way to the host."""

    shape: list[int]  # of the ids, or else of the first input
    size: int  # of all the tensors, in bytes
    other_inputs: dict[str, list[int]]  # images and audio, by shape
    ids: Fetched | None = None
    labels: Fetched | None = None
    mask: Fetched | None = None
    has_mask: bool = False  # perhaps of more dimensions than the ids
    positions: Fetched | None = None
    decoder_ids: Fetched | None = None
    floats: Fetched | None = None  # a few values of the largest input, where there are no ids
    virtual_tokens: int = 0  # the model's outputs have so many more positions, in front

    @property
    def arrived(self) -> bool:
        parts = (self.ids, self.labels, self.mask, self.positions, self.decoder_ids, self.floats)
        return all(part is None or part.arrived for part in parts)

    @cached_property
    def fingerprint(self) -> Hashable:
        """The same for a batch as a DataLoader delivers it and as the model gets it."""
        if self.ids is not None:
            return hash(self.ids.value.astype(np.int32).tobytes())
        if self.floats is None:
            return None
        return hash((*self.shape, *(self.floats.value.view(np.uint32) >> _BFLOAT16_BITS).tolist()))

    def without_values(self) -> "Fed":
        return replace(self, ids=None, labels=None, mask=None, positions=None, decoder_ids=None, floats=None)


def fetch_batch(tensors: Mapping[str, torch.Tensor], whole: bool = True) -> Fed | None:
    """Unless `whole`, only what tells the batch again, and its labels."""
    tensors = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.layout == torch.strided and not tensor.is_nested and tensor.ndim and tensor.numel()
    }
    if not tensors:
        return None
    ids, labels, decoder_ids = token_ids(tensors), tensors.get("labels"), tensors.get("decoder_input_ids")
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    largest = max(floats.values(), key=torch.numel, default=None) if ids is None else None

    def like_ids(name: str) -> Fetched | None:
        tensor = tensors.get(name) if whole and ids is not None else None
        return fetch(tensor) if tensor is not None and tensor.shape == ids.shape else None

    return Fed(
        shape=list((next(iter(tensors.values())) if ids is None else ids).shape),
        size=sum(tensor.nbytes for tensor in tensors.values()),
        other_inputs={
            name: list(tensor.shape)
            for name, tensor in floats.items()
            if tensor.ndim > 1 and name != "attention_mask"
        },
        ids=None if ids is None else fetch(ids),
        labels=fetch(labels) if labels is not None and is_integer(labels) else None,
        mask=like_ids("attention_mask"),
        has_mask="attention_mask" in tensors,
        positions=like_ids("position_ids"),
        decoder_ids=fetch(decoder_ids)
        if whole and decoder_ids is not None and decoder_ids.ndim == 2
        else None,
        floats=None if largest is None else _some_values(largest.detach()),
    )


def _some_values(tensor: torch.Tensor) -> Fetched:
    """Rounded, since the loop may cast its batch."""
    return fetch(every_nth(tensor, tensor.numel() // _FINGERPRINT_VALUES + 1).bfloat16())
