"""Remembers a hash of each row that is trained on, to look for an evaluation's rows among them."""

import weakref
from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np
import torch

from trainwreck.recorder.batches.batch import HostBatch
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.trained_model import TrainedModel
from trainwreck.recorder.records.batch.contents import MAX_ROWS, has_rows, some_of_each_row, tensors_given_to
from trainwreck.recorder.tensors.measures import checksum_of, weight_sample
from trainwreck.recorder.tensors.transfer import Fetched
from trainwreck.run.records.batch import Rotation, RowHistory

MAX_REMEMBERED = 100_000  # rows
DISTINCT_VALUES = 8  # fewer, as in a blank image, do not tell one row from another


class Folds:
    """Which rows a model's weights have learned and which were held out, from one of its runs to the next.

    A new fold begins when training first meets a row that an evaluation held out.
    """

    def __init__(self) -> None:
        self.trainings: set[Hashable] = set()  # two at most
        self.lost_track = False  # of sharded weights, or of rows past the limit
        self._forget()

    def _forget(self) -> None:
        self._earlier: set[int] = set()
        self._present: set[int] = set()
        self._held_out: set[int] = set()
        self._turned: set[int] = set()  # held out in the fold before this one
        self._evaluated: float | None = None  # the weights' checksum, until training goes on

    def train_on(self, rows: list[int], model: TrainedModel) -> None:
        if self._evaluated is not None and self._evaluated != checksum_of(weight_sample(model)):
            self._forget()  # the script has reset the weights
        self._evaluated = None
        if not self._held_out.isdisjoint(rows):
            self._earlier |= self._present
            self._present, self._turned, self._held_out = set(), self._held_out, set()
        if len(self._earlier) + len(self._present) < MAX_REMEMBERED:
            self._present.update(rows)

    def evaluate_on(self, rows: list[int], model: TrainedModel) -> Rotation | None:
        if self._evaluated is None:
            self._evaluated = checksum_of(weight_sample(model))
        outside = [row for row in rows if row not in self._present]
        self._held_out.update(outside)
        # Folds share half of their training rows or more. The tasks of continual learning share none.
        if not self._turned or 3 * len(self._present & self._earlier) < len(self._present):
            return None
        return Rotation(
            held_out=len(self._turned),
            since_trained=len(self._turned & self._present),
            carried_rows=sum(row in self._earlier for row in outside),
        )


_folds = weakref.WeakKeyDictionary[torch.nn.Module, Folds]()


def _folds_of(module: torch.nn.Module) -> Folds:
    return _folds.get(module) or _folds.setdefault(module, Folds())


class TrainedRows:
    """Of one run."""

    def __init__(self) -> None:
        self.is_stopped = False
        self._samples = weakref.WeakKeyDictionary[ForwardCall, Fetched | None]()
        self._trained: Counter[int] = Counter()
        self._remembered = self._fed = 0
        self._identity = object()

    @property
    def _is_remembering(self) -> bool:
        return self._remembered < MAX_REMEMBERED and not self.is_stopped

    def before_forward(self, call: ForwardCall) -> None:
        if call.fed and not call.fed.ids and self._is_remembering:
            self._samples[call] = _sample_of(tensors_given_to(call))

    def add(self, call: ForwardCall, batch: HostBatch, module: torch.nn.Module, model: TrainedModel) -> None:
        folds, is_remembering = _folds_of(module), self._is_remembering
        if len(folds.trainings) < 2:
            folds.trainings.add((self._identity, call.draw and call.draw.dataset_key))
        folds.lost_track |= model.sharded or not is_remembering
        self._fed += batch.shape[0]
        # Where the first axis of the tokens may be time, its slices are no rows.
        if not is_remembering or (batch.ids.size and not batch.is_batch_first):
            return
        rows = _marks_of_texts(batch) if batch.ids.size else _marks(self._samples.pop(call, None))
        self._remembered += batch.shape[0]
        self._trained.update(rows)
        if not model.sharded:
            folds.train_on(rows, model)

    def history_of(
        self,
        batch: HostBatch,
        given: Mapping[str, torch.Tensor],
        module: torch.nn.Module,
        model: TrainedModel,
    ) -> RowHistory:
        rows = _marks_of_texts(batch) if batch.ids.size else _marks(_sample_of(given), only_telling=True)
        folds = _folds_of(module)
        return RowHistory(
            times_trained=[self._trained[row] for row in rows],
            distinct_trained=len(self._trained.keys() & set(rows)),
            known_rows=len(self._trained),
            remembered_rows=self._remembered,
            fed_rows=self._fed,
            tokens=sum(end - start for _, start, end in batch.bounds()),
            distinct_tokens=len(np.unique(batch.ids)),
            rotation=folds.evaluate_on(rows, model) if self._is_remembering and not model.sharded else None,
            folds_unseen=folds.lost_track and len(folds.trainings) > 1,
        )


def _sample_of(given: Mapping[str, torch.Tensor]) -> Fetched | None:
    """Of the largest floating-point input."""
    floats = [one for one in given.values() if one.is_floating_point() and has_rows(one) and one.ndim > 1]
    return some_of_each_row(max(floats, key=torch.numel)) if floats else None


def _marks_of_texts(batch: HostBatch) -> list[int]:
    return [hash(text.tobytes()) for text in batch.documents()[:MAX_ROWS]]


def _marks(sample: Fetched | None, only_telling: bool = False) -> list[int]:
    if sample is None:
        return []
    values = sample.value
    if only_telling:
        distinct = 1 + (np.diff(np.sort(values, axis=1), axis=1) != 0).sum(1)
        values = values[distinct >= max(min(DISTINCT_VALUES, values.shape[1]), 3)]
    return [hash(row.tobytes()) for row in values]
