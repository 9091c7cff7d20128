"""Measures how the mix of the batches changes, in data that is read in order."""

import heapq
from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.records.base import Observer
from trainwreck.run.measurements.data import DataOrder, DataShift

BUCKETS = 128
MAX_TOKENS = 4096  # of a micro-batch, evenly spaced
SETTLING_STEPS = 4
LASTING_SAMPLES = 12  # chance can put a few odd rows side by side
LARGEST_KEPT = 8  # a move is written if it is among so many largest so far
_MEMORY = 16  # steps
_FIRST_INDICES = 8


@dataclass
class _Stretch:
    """The steps from `began` on, beside the mix before them."""

    began: int
    before: NDArray[Any]
    usual: float
    distance: float = 1.0
    samples: int = 0


class OrderObserver(Observer):
    """Keeps a histogram of each step's class labels, or else of its token ids, folded into a few buckets.

    Writes `DataOrder` once, and `DataShift` for as long as the sampler is not seen to shuffle.
    """

    part = "data-order"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._indices: list[int] = []
        self._order_noted = self._streamed = False
        self._of: Literal["tokens", "classes"] = "tokens"
        self._counts: Any = 0
        self._samples = self._steps = 0
        self._mix = np.zeros(BUCKETS)
        self._distances: deque[float] = deque(maxlen=_MEMORY)
        self._open: deque[_Stretch] = deque()
        self._largest = [0.0] * LARGEST_KEPT  # a heap
        self._last_excess = 0.0

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        call = micro.calls[-1] if micro.calls else None
        if call is None or (batch := call.batch) is None:
            return
        if not self._order_noted and call.draw is not None:
            self._indices += (call.draw.indices or [])[:_FIRST_INDICES]
            self._streamed = not call.draw.is_sized or call.draw.indices is None
        values = batch.classes
        self._of = "tokens" if values is None else "classes"
        if values is None:
            values = batch.ids[batch.real]
            values = values[:: len(values) // MAX_TOKENS + 1]
        self._counts = self._counts + np.bincount(values & (BUCKETS - 1), minlength=BUCKETS)
        self._samples += len(batch.bounds())

    def after_update(self, step_state: StepState) -> None:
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
        step, roots, before = self.run.next_step, np.sqrt(mix), np.sqrt(self._mix)
        if self._steps >= SETTLING_STEPS:
            self._open.append(_Stretch(step, before, median(self._distances)))
        for stretch in self._open:
            stretch.distance = min(stretch.distance, _distance(roots, stretch.before))
            stretch.samples += samples
        while self._open and self._open[0].began < step and self._open[0].samples >= LASTING_SAMPLES:
            self._close(self._open.popleft())
        if self._steps:
            self._distances.append(_distance(roots, before))
        self._steps += 1
        self._mix += (mix - self._mix) / min(self._steps, _MEMORY)

    def _close(self, stretch: _Stretch) -> None:
        """The steps after a move echo it ever more faintly, and are left out."""
        excess, last = stretch.distance - stretch.usual, self._last_excess
        self._last_excess = excess
        if excess > max(last, self._largest[0]):
            heapq.heapreplace(self._largest, excess)
            self.run.note(
                DataShift(
                    began=stretch.began,
                    of=self._of,
                    distance=stretch.distance,
                    usual=stretch.usual,
                    streamed=self._streamed,
                )
            )


def _distance(roots: NDArray[Any], other_roots: NDArray[Any]) -> float:
    """Hellinger's, squared."""
    return 1 - float(roots @ other_roots)
