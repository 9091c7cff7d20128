"""Matches the batch that reaches the model with the indices that a DataLoader drew for it."""

import weakref
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.batches.collation import CountingCollator, GivenLabels
from trainwreck.recorder.batches.tensors import is_integer, named_tensors, token_ids

MAX_WAITING = 512  # Trainer collates a whole accumulation window before its first forward pass
_FINGERPRINT_VALUES = 32
_COUNTED_BATCHES = 2  # of each pass over the data


@dataclass(frozen=True)
class Draw:
    fingerprint: Hashable
    indices: list[int] | None
    why_no_indices: str
    labels: Any  # some trainers keep them from the model
    dataset: Any
    sampler: Any  # of batches, where the loader makes batches
    given_labels: GivenLabels | None = None  # what the collator was given, at the start of a pass


@dataclass
class _Loader:
    ordered: dict[int, Any] = field(default_factory=dict)
    waiting: deque[Draw] = field(default_factory=lambda: deque(maxlen=MAX_WAITING))


class Draws:
    def __init__(self) -> None:
        self._loaders: weakref.WeakKeyDictionary[Any, _Loader] = weakref.WeakKeyDictionary()
        # An iterator can be gone before its last batches reach the model.
        self._latest: deque[_Loader] = deque(maxlen=3)

    def ordered(self, iterator: Any, indices: Any) -> None:
        fetcher = getattr(iterator, "_dataset_fetcher", None)  # an iterator with workers has none
        if iterator not in self._loaders and fetcher is not None:
            fetcher.collate_fn = CountingCollator(fetcher.collate_fn)
        self._loaders.setdefault(iterator, _Loader()).ordered[getattr(iterator, "_send_idx", 0)] = indices

    def delivered(self, iterator: Any, batch: Any) -> None:
        loader = self._loaders.setdefault(iterator, _Loader())
        indices = loader.ordered.pop(getattr(iterator, "_rcvd_idx", 1) - 1, None)
        if not getattr(iterator, "_in_order", True):
            loader.ordered.clear()
            indices = None
        tensors = named_tensors(batch)
        labels = tensors.get("labels")
        streamed = isinstance(iterator._dataset, torch.utils.data.IterableDataset)
        loader.waiting.append(
            Draw(
                _fingerprint(tensors),
                None if streamed else _as_rows(indices),
                "the data is streamed, so it has no row numbers"
                if streamed
                else "the sampler gave no row numbers",
                labels if labels is not None and is_integer(labels) and torch.is_grad_enabled() else None,
                iterator._dataset,
                iterator._index_sampler,
                _given_labels(iterator),
            )
        )
        if not self._latest or self._latest[-1] is not loader:
            others = [other for other in self._latest if other is not loader]
            self._latest = deque([*others, loader], maxlen=3)

    def claim(self, tensors: Mapping[str, Any], in_order: bool) -> Draw | None:
        """`in_order`: the loop is known to make one call for each batch."""
        fingerprint = _fingerprint(tensors)
        for loader in reversed(self._latest):
            for position, draw in enumerate(loader.waiting):
                if fingerprint is not None and draw.fingerprint == fingerprint:
                    for _ in range(position + 1):
                        loader.waiting.popleft()
                    return draw
        # The loop tokenized or reshaped its batch. Where only one is waiting, it is that one.
        waiting = self._latest[-1].waiting if self._latest else deque()
        return waiting.popleft() if len(waiting) == 1 or (in_order and waiting) else None


def _given_labels(iterator: Any) -> GivenLabels | None:
    fetcher: Any = getattr(iterator, "_dataset_fetcher", None)
    counter = getattr(fetcher, "collate_fn", None)
    if not isinstance(counter, CountingCollator):
        return None
    if counter.calls >= _COUNTED_BATCHES:
        fetcher.collate_fn = counter.collate
    return counter.latest


def _as_rows(indices: Any) -> list[int] | None:
    rows: Any = np.asarray(indices) if isinstance(indices, list | tuple | np.ndarray) else np.empty(0)
    return rows.tolist() if rows.ndim == 1 and rows.dtype.kind in "iu" else None


def _fingerprint(tensors: Mapping[str, Any]) -> Hashable:
    ids = token_ids(tensors)
    if ids is not None:
        return hash(ids.to("cpu", torch.int32, copy=True).numpy().tobytes())
    floats = [tensor for tensor in tensors.values() if tensor.is_floating_point() and tensor.numel()]
    if not floats:
        return None
    largest = max(floats, key=torch.numel).detach()
    positions = torch.arange(
        0, largest.numel(), largest.numel() // _FINGERPRINT_VALUES + 1, device=largest.device
    )
    return hash((largest.shape, *largest.take(positions).bfloat16().tolist()))
