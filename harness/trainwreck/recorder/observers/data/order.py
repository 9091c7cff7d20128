"""Watches data that is read in order for a lasting change in what the batches are made of."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainwreck.recorder.batches.tensors import to_host
from trainwreck.recorder.calls import Call
from trainwreck.recorder.observers.base import Observer
from trainwreck.recorder.observers.data.targets import cross_entropies
from trainwreck.run.events.data import DataOrder, DataShift

BUCKETS = 128
MAX_TOKENS = 4096  # of a micro-batch, evenly spaced
SETTLING_STEPS = 4
USUAL_MULTIPLE = 4.0
MIN_DISTANCE = {"tokens": 0.03, "classes": 0.9}
LASTING_SAMPLES = 12  # chance can put a few odd rows side by side
MAX_EVENTS = 32
_MEMORY = 16  # steps
_FIRST_INDICES = 8
_NODES_ABOVE_LOSS = 4


class OrderObserver(Observer):
    """Keeps a histogram of each step's class labels, or else of its token ids, folded into a few buckets.

    Writes `data-order` once: `shuffled` is true where the sampler drew its rows out of order, which ends the
    watch. Writes `data-shift` once a change has lasted: the step at which it `began`, whether it is `of`
    `tokens` or `classes`, its `distance` from the steps before (0 for the same mix, 1 for nothing in common), the
    `usual` distance, and whether the data is `streamed`.
    """

    part = "data-order"

    def __init__(self, run: Any) -> None:
        super().__init__(run)
        self._indices: list[int] = []
        self._order_noted = self._streamed = False
        self._of = "tokens"
        self._counts: Any = 0
        self._samples = self._events = 0
        self._start_again()

    def _start_again(self) -> None:
        self._mix = np.zeros(BUCKETS)
        self._usual = 0.0
        self._steps = 0
        self._odd_since: int | None = None
        self._odd_samples = 0

    def before_backward(self, window: Any, calls: list[Call], loss: Any) -> None:
        call = calls[-1] if calls else None
        if call is None or (batch := call.batch) is None:
            return
        if not self._order_noted and call.draw is not None:
            self._indices += (call.draw.indices or [])[:_FIRST_INDICES]
            self._streamed = not hasattr(call.draw.dataset, "__len__") or call.draw.indices is None
        values = self._classes(batch, loss) if batch.sequence_loss is not None else None
        self._of = "tokens" if values is None else "classes"
        if values is None:
            values = batch.ids[batch.real]
            values = values[:: len(values) // MAX_TOKENS + 1]
        self._counts = self._counts + np.bincount(values & (BUCKETS - 1), minlength=BUCKETS)
        self._samples += len(batch.bounds())

    @staticmethod
    def _classes(batch: Any, loss: Any) -> NDArray[Any] | None:
        if batch.labels is not None and batch.labels.ndim == 1:
            return batch.labels
        nodes = cross_entropies(loss, _NODES_ABOVE_LOSS)
        return to_host(nodes[0]._saved_target).ravel() if nodes else None

    def after_update(self, window: Any) -> None:
        counts, samples, self._counts, self._samples = self._counts, self._samples, 0, 0
        total = counts.sum() if samples else 0
        if not self._order_noted:
            self._note_order(measurable=total > 0)
        if total:
            self._follow(counts / total, samples)

    def _note_order(self, measurable: bool) -> None:
        shuffled = int((np.diff(self._indices) < 0).sum()) >= 2  # one descent is the start of an epoch
        if shuffled or self.run.nth_step >= _FIRST_INDICES or self.run.settings.get("objective"):
            self._order_noted = True
            followed = measurable and not self.run.settings.get("objective")
            if shuffled or followed:
                self.run.note(DataOrder(shuffled=shuffled))
            if shuffled or not followed:
                self.sleep_until()

    def _follow(self, mix: NDArray[Any], samples: int) -> None:
        distance = 1 - float(np.sqrt(mix * self._mix).sum())  # Hellinger's, squared
        if self._steps >= SETTLING_STEPS and distance > max(
            USUAL_MULTIPLE * self._usual, MIN_DISTANCE[self._of]
        ):
            self._odd_since = self._odd_since or self.run.next_step
            self._odd_samples += samples
            if self._odd_since < self.run.next_step and self._odd_samples >= LASTING_SAMPLES:
                self._note_shift(distance)
            return
        self._odd_since, self._odd_samples = None, 0
        if self._steps:
            self._usual += (distance - self._usual) / min(self._steps, _MEMORY)
        self._steps += 1
        self._mix += (mix - self._mix) / min(self._steps, _MEMORY)

    def _note_shift(self, distance: float) -> None:
        details: Any = {
            "began": self._odd_since,
            "of": self._of,
            "distance": distance,
            "usual": self._usual,
            "streamed": self._streamed,
        }
        self.run.note(DataShift(**details))
        self._start_again()
        self._events += 1
        if self._events == MAX_EVENTS:
            self.sleep_until()
