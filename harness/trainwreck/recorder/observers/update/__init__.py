"""The loss, the gradient, the update and the schedule."""

from trainwreck.recorder.integrations.trl.preference import Preference
from trainwreck.recorder.observers.base import Observer
from trainwreck.recorder.observers.update.loss import LossFormObserver, LossScaleObserver
from trainwreck.recorder.observers.update.reach import Reach
from trainwreck.recorder.observers.update.schedule import Pace
from trainwreck.recorder.observers.update.shards import Shards
from trainwreck.recorder.observers.update.weights import Weights

OBSERVERS: tuple[type[Observer], ...] = (
    Shards,
    LossFormObserver,
    LossScaleObserver,
    Preference,
    Reach,
    Weights,
    Pace,
)
