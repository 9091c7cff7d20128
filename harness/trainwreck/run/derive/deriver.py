"""Hands each record of one rank to what derives measurements from it."""

from collections.abc import Iterable, Mapping
from typing import Any

from trainwreck.run.derive import loss
from trainwreck.run.derive.calls import Calls
from trainwreck.run.derive.evaluation import Evaluations
from trainwreck.run.derive.states import States
from trainwreck.run.derive.training import TrainingBatches
from trainwreck.run.measurements.preparation import BatchedMap, ShrinkingMaps
from trainwreck.run.measurements.weights import CheckpointChoice
from trainwreck.run.records.base import Event
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.call import Call
from trainwreck.run.records.data import Data
from trainwreck.run.records.graph import Graph
from trainwreck.run.records.settings import Setup
from trainwreck.run.records.state import State

_OF_A_MAP = ("function", "columns", "batches", "share_of_bytes")


class Deriver:
    """Remembers of earlier records only what later ones are compared with."""

    def __init__(self) -> None:
        self._states, self._calls, self._training = States(), Calls(), TrainingBatches()
        self._evaluations = Evaluations(self._training)

    def take(self, record: Event, settings: Mapping[str, Any]) -> Iterable[Event]:
        match record:
            case State():
                return self._states.take(record)
            case Graph():
                return loss.measurements_of(record, settings)
            case Call():
                return self._calls.take(record)
            case Batch(phase="train"):
                return self._training.take(record, settings)
            case Batch(phase="eval"):
                return self._evaluations.take(record)
            case Batch():
                return self._evaluations.take_generated(record)
            case Data(name="map", rows_in=int(given), rows_out=int(kept), details={"batches": _}):
                counts = {name: record.details[name] for name in _OF_A_MAP}
                found = BatchedMap(rows_given=given, rows_kept=kept, **counts)
                return [ShrinkingMaps(maps=[found])] if kept < given else []
            case Setup(values={"metric_for_best_model": str(metric), "greater_is_better": greater}):
                return [CheckpointChoice(metric=metric, greater_is_better=bool(greater))]
        return ()
