"""Describes the share of the data that this rank gets, and whether it gets the same in each epoch."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.loop.trained_model import averages_over_ranks
from trainwreck.recorder.process import libraries
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.store.writer import place_in_job
from trainwreck.run.measurements.data import Epochs, Loader, Split

COMPARED_ROWS = 8  # at the start of an epoch
_DEEPEST = 8
_ROWS_DIGESTED = 8
_VALUES_DIGESTED = 4096


class LoaderObserver(Observer):
    """On several ranks, writes `Loader` once."""

    part = "shards"

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        self.sleep_until()
        if place_in_job()[1] == 1 or micro.index:
            return
        # Tensor-parallel ranks are given one batch on purpose.
        classes = [kind.__name__ for model in self.run.trained_modules[:1] for kind in type(model).__mro__]
        is_data_parallel = "FSDPModule" in classes or any(map(averages_over_ranks, step_state.wrappers))
        self.run.describe({"data_parallel": is_data_parallel})
        if draw := next((call.draw for call in micro.calls if call.draw), None):
            splits = [*_splits(draw.sampler), *_splits(draw.dataset)]
            rows = len(draw.dataset) if draw.is_sized else None
            self.run.note(Loader(splits=splits, rows=rows, digest=_digest(draw.dataset) if rows else None))


class EpochsObserver(Observer):
    """Writes `Epochs` once, for a sampler that needs `set_epoch`: when that is called, or the first rows return."""

    part = "epochs"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._epoch: int | None = None
        self._first: list[int] = []
        self._latest: list[int] = []

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        draw = next((call.draw for call in micro.calls if call.draw and call.draw.indices), None)
        sampler = getattr(draw and draw.sampler, "sampler", None)
        epoch = getattr(sampler, "epoch", None)
        if draw is None or epoch is None or getattr(sampler, "shuffle", False) is not True:
            return self.sleep_until()
        rows = draw.indices or []
        self._epoch = epoch if self._epoch is None else self._epoch
        if len(self._first) < COMPARED_ROWS and epoch == self._epoch:
            self._first += rows
            return None
        self._latest = [*self._latest, *rows][-len(self._first) :]
        if epoch != self._epoch or self._latest == self._first:
            self.run.note(Epochs(same_order=epoch == self._epoch))
            self.sleep_until()
        return None


def _splits(stage: Any) -> Iterator[Split]:
    """Goes inward through the samplers, or the streams, that wrap one another."""
    for _ in range(_DEEPEST):
        fields = getattr(stage, "__dict__", {})
        by_node = libraries.ask("stream_split", stage)
        parts = fields.get("num_replicas") or fields.get("num_processes") or (by_node and by_node[1])
        if isinstance(parts, int) and parts > 1:
            name = by_node[0] if by_node else type(stage).__name__
            yield Split(by=name, parts=parts, by_accelerate=type(stage).__module__.startswith("accelerate."))
        inner = [fields[name] for name in ("batch_sampler", "sampler") if fields.get(name) is not None]
        if isinstance(stage, IterableDataset) and "dataset" in fields:
            inner.append(fields["dataset"])
        if not inner:
            return
        stage = inner[0]


def _digest(dataset: Any) -> int | None:
    """Indexing a data set can draw random numbers or read files, so only known stores are read."""
    rows = np.unique(np.linspace(0, len(dataset) - 1, _ROWS_DIGESTED).astype(int)).tolist()
    if isinstance(dataset, Subset):
        content: Any = [int(dataset.indices[row]) for row in rows]
    elif isinstance(dataset, TensorDataset):
        content = [dataset.tensors[0][row] for row in rows]
    elif type(dataset) in (list, tuple, torch.Tensor):
        content = [dataset[row] for row in rows]
    elif (content := libraries.ask("stored_rows", dataset, rows)) is None:
        return None
    return zlib.crc32(repr(_plain(content)).encode())


def _plain(value: Any) -> Any:
    """The part of a row that two processes would write alike."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.reshape(-1)[:_VALUES_DIGESTED].tolist()
    if isinstance(value, Mapping):
        return [_plain(value[key]) for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value[:_VALUES_DIGESTED]]
    if isinstance(value, str):
        return value[:_VALUES_DIGESTED]
    return value if isinstance(value, int | float) else None
