"""What a run leaves at each step for the watchdog and for the exit hooks: when it was, and in which code."""

import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from trainwreck.recorder.process.stacks import Position, positions
from trainwreck.run.records.base import Record
from trainwreck.run.records.progress import End

_RECENT_STEPS = 32

unended: dict["Heartbeat", None] = {}  # the runs of this process that have no end yet
# By thread: a GAN's two runs take turns, and only the last to step can stall.
latest: dict[int, "Heartbeat"] = {}
os.register_at_fork(after_in_child=unended.clear)
os.register_at_fork(after_in_child=latest.clear)


class Heartbeat:
    """The training thread writes its fields, and the watchdog only reads them."""

    def __init__(self, write: Callable[[Record], None], keep_text: bool) -> None:
        self.write, self.keep_text = write, keep_text
        self.next_step = 1
        self.steps_taken = 0
        self.passes = 0  # forward passes since the last step, evaluation's too
        self.with_gradients = True  # the last of them
        self.time = time.monotonic()  # of the last step
        self.step_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self.longest_step_seconds = 0.0
        self.thread = threading.get_ident()
        self.stack: list[Position] = []  # at the last step, or before the first at the last forward pass
        self.written_end: End | None = None  # by a hook, since the last step
        self._model: Callable[[], Any] = lambda: None
        self._trains_in_train_mode = False
        unended[self] = None

    def follow(self, modules: Iterable[Any]) -> None:
        self._model = weakref.ref(next(iter(modules)))

    def fed(self, step: int, with_gradients: bool) -> None:
        self.next_step, self.with_gradients = step, with_gradients
        self.passes += 1
        if not self.steps_taken:
            self._mark()

    def stepped(self, step: int) -> None:
        now = time.monotonic()
        if self.steps_taken:  # the first step also compiles, and waits for the other ranks
            self.step_seconds.append(now - self.time)
            self.longest_step_seconds = max(self.longest_step_seconds, now - self.time)
        self.time, self.next_step, self.passes, self.written_end = now, step + 1, 0, None
        self.with_gradients = True
        self.steps_taken += 1
        self._trains_in_train_mode = getattr(self._model(), "training", False)
        unended[self] = None
        self._mark()

    @property
    def in_eval_mode(self) -> bool:
        return self._trains_in_train_mode and not getattr(self._model(), "training", True)

    def _mark(self) -> None:
        self.thread, self.stack = threading.get_ident(), positions(sys._getframe(2))
        latest[self.thread] = self
