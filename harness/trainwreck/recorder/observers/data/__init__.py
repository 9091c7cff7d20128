"""The data that reaches the model, its labels, and what each position can attend to."""

from trainwreck.recorder.integrations.trl.dropped_rows import DroppedRowsObserver
from trainwreck.recorder.observers.base import Observer
from trainwreck.recorder.observers.data.labels import LabelsObserver
from trainwreck.recorder.observers.data.order import OrderObserver
from trainwreck.recorder.observers.data.output_rows import TokenRowsObserver
from trainwreck.recorder.probes.attention import AttentionObserver

OBSERVERS: tuple[type[Observer], ...] = (
    DroppedRowsObserver,
    OrderObserver,
    LabelsObserver,
    TokenRowsObserver,
    AttentionObserver,
)
