"""A thread that measures a run while it takes no step. It reads stacks, clocks and counters, and never a tensor."""

import _thread
import contextlib
import functools
import os
import signal
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import FrameType

from trainwreck.recorder.process import devices, endings, stacks
from trainwreck.recorder.process.heartbeat import Heartbeat, latest, unended
from trainwreck.run.records.pauses import Pause

TICK_SECONDS = 1.0
# A pause is written as it reaches each of these, and each doubling of the last. So is a stack that stands still.
REPORT_AT_SECONDS = (5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800)
_STRAY_LOOKS = 2  # a loop that polls is now and then caught outside its `sleep`


@functools.cache
def start() -> None:
    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
        _thread.start_new_thread(_keep_watch, ())  # not `threading`: a script may join all that it lists


os.register_at_fork(after_in_child=start.cache_clear)  # a fork inherits no thread


def _keep_watch() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the script's threads
    watches: dict[Heartbeat, _Watch] = {}
    while True:
        time.sleep(TICK_SECONDS)
        try:
            _tick(watches)
        except Exception as error:
            endings.hook_failed("stalls", error)
            return


def _tick(watches: dict[Heartbeat, "_Watch"]) -> None:
    paused = [p for p in list(latest.values()) if p in unended and time.monotonic() - p.time > TICK_SECONDS]
    for heartbeat, watch in list(watches.items()):
        if heartbeat not in paused or heartbeat.steps_taken != watch.steps_taken:
            watches.pop(heartbeat).close()
    for heartbeat in paused:
        if stacks.has_returned(heartbeat.stack, stacks.positions(_frame_of(heartbeat))):
            endings.task_returned(heartbeat.thread)
        else:
            watches[heartbeat] = watches.get(heartbeat) or _Watch(heartbeat)
            watches[heartbeat].look(_frame_of(heartbeat))


def _frame_of(heartbeat: Heartbeat) -> FrameType | None:
    """A frame keeps its tensors alive. Held in a variable, this dict would be in a cycle with our own frame."""
    return sys._current_frames().get(heartbeat.thread)


class _Watch:
    """Follows one pause. Its seconds are counted in ticks, so that the time under Ctrl-Z is left out."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat, self.steps_taken = heartbeat, heartbeat.steps_taken
        self._seconds, self._still_seconds = TICK_SECONDS, 0.0
        self._looked = time.monotonic()
        self._stack: list[stacks.Position] = []
        self._passes, self._strays = heartbeat.passes, 0
        self._work: tuple[float, float, float] | None = None
        self._written: Pause | None = None
        self._marks = (0.0, 0.0)  # that it had reached

    def look(self, frame: FrameType | None) -> None:
        now, stack = time.monotonic(), stacks.positions(frame)
        passed, self._looked = min(now - self._looked, 2 * TICK_SECONDS), now
        self._seconds += passed
        self._still_seconds += passed
        self._strays = 0 if stack == self._stack else self._strays + 1
        if self._strays > _STRAY_LOOKS or self.heartbeat.passes != self._passes or not self._stack:
            self._stack, self._passes = stack, self.heartbeat.passes
            self._strays, self._still_seconds = 0, 0.0
        marks = _mark(self._seconds), _mark(self._still_seconds)
        if self._work is None:  # not at once, since most pauses are no more than a slow step
            self._work = _work_done() if 2 * self._seconds >= REPORT_AT_SECONDS[0] else None
        elif not self._strays and marks != self._marks:
            self._marks = marks
            self._write(frame, self._work)

    def close(self) -> None:
        if self._written and (self.heartbeat.steps_taken != self.steps_taken or self.heartbeat in unended):
            self.heartbeat.write(replace(self._written, seconds=self._seconds, time=time.time(), over=True))

    def _write(self, frame: FrameType | None, before: tuple[float, float, float]) -> None:
        heartbeat, work = self.heartbeat, _work_done()
        span, cpu_seconds, io_bytes = (now - then for now, then in zip(work, before, strict=True))
        self._work, recent = work, list(heartbeat.step_seconds)
        shared = stacks.shared_depth(heartbeat.stack, self._stack)
        self._written = Pause(
            step=heartbeat.next_step,
            time=time.time(),
            seconds=self._seconds,
            still_seconds=self._still_seconds,
            cpu_share=max(cpu_seconds, 0) / span,
            bytes_per_second=max(io_bytes, 0) / span,
            usual_step_seconds=statistics.median(recent) if recent else None,
            longest_step_seconds=heartbeat.longest_step_seconds,
            passes=heartbeat.passes,
            with_gradients=heartbeat.with_gradients,
            in_eval_mode=heartbeat.in_eval_mode,
            in_loop=stacks.is_in_loop(heartbeat.stack, self._stack),
            stack=stacks.described(frame, shared, heartbeat.keep_text),
            collectives=devices.collectives_begun(),
            queues_collectives=devices.queues_collectives(),
        )
        heartbeat.write(self._written)


def _mark(seconds: float) -> float:
    """The last reporting time that `seconds` has reached."""
    mark = max((mark for mark in REPORT_AT_SECONDS if mark <= seconds), default=0)
    while mark >= REPORT_AT_SECONDS[-1] and 2 * mark <= seconds:
        mark *= 2
    return mark


def _work_done() -> tuple[float, float, float]:
    """The time, CPU seconds with those of data workers and other children, and bytes moved. Linux tells most."""
    times, io_bytes = os.times(), 0
    with contextlib.suppress(OSError, ValueError, IndexError):
        counts = Path("/proc/self/io").read_text().split()
        io_bytes = int(counts[1]) + int(counts[3])
    return time.monotonic(), sum(times[:4]) + _cpu_seconds_below(str(os.getpid())), io_bytes


def _cpu_seconds_below(pid: str) -> float:
    seconds = 0.0
    with contextlib.suppress(OSError, ValueError):  # a process may end while it is read
        for children in Path("/proc", pid, "task").glob("*/children"):
            for child in children.read_text().split():
                ticks = Path("/proc", child, "stat").read_text().rpartition(")")[2].split()[11:15]
                seconds += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + _cpu_seconds_below(child)
    return seconds
