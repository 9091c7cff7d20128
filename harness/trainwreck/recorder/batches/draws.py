"""Matches the batch that reaches the model with the indices that a DataLoader drew for it."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainwreck.recorder.batches.collation import GivenRows, ReadingCollator
from trainwreck.recorder.batches.tensors import Fed, fetch_batch, is_integer, named_tensors
from trainwreck.recorder.process import libraries
from trainwreck.run.records.batch import GivenLabels

MAX_WAITING = 512  # Trainer collates a whole accumulation window before its first forward pass
# The batches whose rows are read. Where the collator is seen to sort them, all are.
_READ_OF_A_PASS, _READ_OF_A_DATA_SET = 2, 8


@dataclass(eq=False)
class Draw:
    number: int  # among all that were delivered
    fed: Fed | None  # it has the labels, which some trainers keep from the model
    indices: list[int] | None
    dataset: torch.utils.data.Dataset
    dataset_key: Hashable  # the same for every draw from one data set, and outlives it
    is_streamed: bool
    sampler: torch.utils.data.Sampler  # of batches, where the loader makes batches
    collator: Callable[[], Any]  # a weak reference, since a collator may hold the model
    workers: int
    classes: torch.Tensor | None  # the one tensor in it with an integer for each sample
    rows: list[int] | None  # `indices`, in the order of the batch's sequences
    given_labels: GivenLabels | None = None  # what the collator was given, at the start of a pass
    expected: bool = False  # by some call

    @property
    def is_sized(self) -> bool:
        return not self.is_streamed and isinstance(self.dataset, Sized)

    @property
    def fingerprint(self) -> Hashable:
        return self.fed and self.fed.fingerprint


@dataclass(eq=False)
class _Loader:
    ordered: dict[int, Any] = field(default_factory=dict)
    waiting: deque[Draw] = field(default_factory=lambda: deque(maxlen=MAX_WAITING))
    dataset_key: Hashable = None
    delivered: int = 0
    # The last draw that reached the model as it is, and how many had been delivered by then.
    matched: Callable[[], Draw | None] = lambda: None
    matched_at: int | None = None


class Draws:
    def __init__(self) -> None:
        self.count = 0
        self._read: Counter[Hashable] = Counter()  # batches, by data set
        self._sorted: set[Hashable] = set()  # the data sets whose collator changes the order
        self._loaders = weakref.WeakKeyDictionary[_BaseDataLoaderIter, _Loader]()
        self._latest = [_Loader()]  # an iterator can be gone before its last batches reach the model
        self._datasets = weakref.WeakValueDictionary[int, torch.utils.data.Dataset]()  # by key

    def ordered(self, iterator: _BaseDataLoaderIter, indices: object) -> None:
        loader = self._loaders.get(iterator)
        if loader is None:
            loader = self._loaders[iterator] = _Loader()
            if fetcher := getattr(iterator, "_dataset_fetcher", None):  # an iterator with workers has none
                fetcher.collate_fn = ReadingCollator(fetcher.collate_fn)
        loader.ordered[getattr(iterator, "_send_idx", 0)] = indices

    def delivered(self, iterator: _BaseDataLoaderIter, batch: object) -> None:
        loader = self._loaders.get(iterator) or self._loaders.setdefault(iterator, _Loader())
        indices = loader.ordered.pop(getattr(iterator, "_rcvd_idx", 1) - 1, None)
        if not getattr(iterator, "_in_order", True):
            loader.ordered.clear()
            indices = None
        is_streamed = isinstance(iterator._dataset, torch.utils.data.IterableDataset)
        self.count += 1
        if loader.dataset_key is None:
            loader.dataset_key = self._key_of(iterator._dataset)
        tensors, collator = named_tensors(batch), iterator._collate_fn
        vectors = [tensor for tensor in tensors.values() if tensor.ndim == 1 and is_integer(tensor)]
        draw = Draw(
            number=self.count,
            fed=fetch_batch(tensors, whole=False),
            indices=(indices := None if is_streamed else _as_rows(indices)),
            rows=indices,
            dataset=iterator._dataset,
            dataset_key=loader.dataset_key,
            is_streamed=is_streamed,
            sampler=iterator._index_sampler,
            collator=weakref.ref(collator) if type(collator).__weakrefoffset__ else lambda: None,
            workers=iterator._num_workers,
            classes=vectors[0].clone() if len(vectors) == 1 else None,  # the loader's may be pinned or shared
        )
        self._look_at_the_collator(iterator, loader, draw, vectors)
        loader.waiting.append(draw)
        if self._latest[-1] is not loader:
            self._latest = [*(other for other in self._latest[-3:] if other is not loader), loader]

    def _look_at_the_collator(
        self, iterator: _BaseDataLoaderIter, loader: _Loader, draw: Draw, vectors: list[torch.Tensor]
    ) -> None:
        key, fetcher = draw.dataset_key, getattr(iterator, "_dataset_fetcher", None)
        reader: Any = getattr(fetcher, "collate_fn", None)
        loader.delivered += 1
        is_new = loader.delivered <= _READ_OF_A_PASS or self._read[key] < _READ_OF_A_DATA_SET
        if not is_new and key not in self._sorted:
            if fetcher and isinstance(reader, ReadingCollator):
                fetcher.collate_fn = reader.collate
            return
        self._read[key] += 1
        given = reader.latest if isinstance(reader, ReadingCollator) else _stored_rows(draw)
        draw.given_labels, ids = given.labels if given else None, draw.fed.ids if draw.fed else None
        order, is_reordered = None, given is not None and given.is_reordered_in(vectors)
        if given and ids and ids.arrived:
            order = given.order_in(ids.value)
            is_reordered = order != sorted(order) if order else is_reordered or given.is_sorted_in(ids.value)
        if is_reordered:
            self._sorted.add(key)
        if key in self._sorted and (indices := draw.indices):
            draw.rows = [indices[row] for row in order] if order and len(order) == len(indices) else None

    def _key_of(self, dataset: torch.utils.data.Dataset) -> Hashable:
        """Not its id: a new data set often gets the address of one that was just freed."""
        if not type(dataset).__weakrefoffset__:  # a list, say
            return id(dataset), len(dataset) if type(dataset) in (list, tuple) else None
        key = next((key for key, known in self._datasets.items() if known is dataset), self.count)
        self._datasets[key] = dataset
        return key

    def waiting(self) -> Sequence[Draw]:
        """The latest loader's batches that were not trained on, oldest first."""
        return self._latest[-1].waiting

    def expect(self, shape: Collection[int]) -> Draw | None:
        """The draw that a batch of this shape most likely is, with no look at its values."""
        for draw in tuple(self._latest[-1].waiting):
            if not draw.expected and draw.fed is not None and draw.fed.shape == shape:
                draw.expected = True
                return draw
        return None

    def claim(self, fed: Fed, draws_before: int, in_order: bool) -> Draw | None:
        """Calls claim in the order in which they were made. `in_order`: there is one call for each batch."""
        fingerprint = fed.fingerprint
        for loader in reversed(self._latest) if fingerprint is not None else ():
            for position, draw in enumerate(tuple(loader.waiting)):
                if draw.number <= draws_before and draw.fingerprint == fingerprint:
                    for _ in range(position + 1):
                        loader.waiting.popleft()
                    loader.matched, loader.matched_at = weakref.ref(draw), draws_before
                    return draw
        # A second call on one batch, as in adversarial training, must not take a batch that was fetched ahead.
        if self._latest[-1].matched_at == draws_before:
            again = self._latest[-1].matched()
            return again if again and again.fingerprint == fingerprint else None
        # The loop tokenized or reshaped its batch. Where only one was waiting, it is that one.
        waiting = self._latest[-1].waiting
        candidates = sum(draw.number <= draws_before for draw in tuple(waiting))
        return waiting.popleft() if candidates == 1 or (in_order and candidates) else None


def _stored_rows(draw: Draw) -> GivenRows | None:
    """For rows that a worker process collated. Only stored rows are read: a data set's own code may have state."""
    if draw.indices is None or draw.fed is None or draw.fed.ids is None:
        return None
    if type(draw.dataset) is list:
        return GivenRows.of([draw.dataset[index] for index in draw.indices])
    as_stored = libraries.ask("gives_rows_as_stored", draw.dataset)
    return GivenRows.of(libraries.ask("stored_rows", draw.dataset, draw.indices)) if as_stored else None


def _as_rows(indices: object) -> list[int] | None:
    if type(indices) is list and set(map(type, indices)) <= {int}:
        return indices.copy()
    rows: Any = np.asarray(indices) if isinstance(indices, list | tuple | np.ndarray) else np.empty(0)
    return rows.tolist() if rows.ndim == 1 and rows.dtype.kind in "iu" else None
