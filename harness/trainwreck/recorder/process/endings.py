"""Writes how a run ended, also where `atexit` is never reached or is not told the exit status."""

import atexit
import builtins
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from trainwreck.recorder.process import stacks
from trainwreck.recorder.process.devices import lasting_fault
from trainwreck.recorder.process.guard import failure_of
from trainwreck.recorder.process.heartbeat import Heartbeat, latest, unended
from trainwreck.recorder.process.memory_use import memory_peaks
from trainwreck.run.records.memory import MemoryPeaks
from trainwreck.run.records.progress import End, How

_ERROR_KINDS = {
    "out of memory": ("out of memory", "allocate memory", "bad_alloc", "alloc_failed"),
    "lost another rank": ("closed by peer", "reset by peer", "remote process exited"),
}
_exiting = threading.Event()


def end(heartbeat: Heartbeat, how: How, error: BaseException | None) -> None:
    """The recorder's own word that the run is over. What a hook has seen since the last step is more exact."""
    unended.pop(heartbeat, None)
    seen = heartbeat.written_end
    if seen and how != "stopped" and (seen.how == "exception" or seen.status):
        return
    if seen and seen.how == "idle" and heartbeat.thread != threading.get_ident() and how == "exception":
        how, error = "finished", None  # its thread was done before another one raised
    ending = _failure(heartbeat, error) if error else End(how=how, exception=None, at_exit=_exiting.is_set())
    heartbeat.write(ending)


def task_returned(thread: int, error: BaseException | None = None) -> None:
    """A thread, a pool's task or a notebook's cell is over. The process may be killed later, at no loss."""
    for heartbeat in list(unended):
        if heartbeat.thread == thread and heartbeat.written_end is None:
            _write(heartbeat, _failure(heartbeat, error) if error else End(how="idle", exception=None))


def hook_failed(part: str, error: Exception) -> None:
    for heartbeat in list(unended):
        heartbeat.write(failure_of(part, error))


def install_hooks() -> None:
    _hook_exits()
    if multiprocessing.parent_process():
        _hook_pool_results()


@functools.cache
def _hook_exits() -> None:
    atexit.register(_exiting.set)  # later than the handler that ends the runs, and so run before it
    _hear(sys, "exit", _exit_called)
    _hear(os, "_exit", _leaving_at_once)
    _hear(threading, "excepthook", _thread_raised)
    if type(quitter := getattr(builtins, "exit", None)).__name__ == "Quitter":
        _hear(type(quitter), "__call__", lambda caller, _, code=None: _exit_called(caller, code))


@functools.cache
def _hook_pool_results() -> None:
    """`with Pool()` kills its workers as soon as it has their results, so the end is written before they are sent."""
    _hear(Connection, "send_bytes", _sending)


def _hear(owner: Any, name: str, listener: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def heard(*args: Any, **kwargs: Any) -> Any:
        if unended:
            try:
                listener(sys._getframe(), *args, **kwargs)
            except Exception as error:
                hook_failed("ending", error)
        return original(*args, **kwargs)

    setattr(owner, name, heard)


def _exit_called(caller: FrameType, code: object = None) -> None:
    heartbeat, status = latest.get(threading.get_ident()), _status_of(code)
    if status and heartbeat is not None and heartbeat in unended:
        _write(heartbeat, _exit(heartbeat, caller, status))


def _leaving_at_once(caller: FrameType, status: int) -> None:
    frames = sys._current_frames() | {threading.get_ident(): caller}
    for heartbeat in list(unended):
        if heartbeat.written_end is None or heartbeat.written_end.how == "idle":
            _write(heartbeat, _exit(heartbeat, frames.get(heartbeat.thread), status))


def _exit(heartbeat: Heartbeat, frame: FrameType | None, status: int) -> End:
    # Hydra, click and `torch.multiprocessing` print an exception and then exit.
    if status and (handled := sys.exception()) and not isinstance(handled, SystemExit):
        return replace(_failure(heartbeat, handled), status=status)
    if status and stacks.is_in_loop(heartbeat.stack, stacks.positions(frame)):
        return End(how="exception", exception="SystemExit", status=status)
    return End(how="finished", exception=None, status=status)


def _thread_raised(_: FrameType, raised: threading.ExceptHookArgs) -> None:
    task_returned(threading.get_ident(), None if raised.exc_type is SystemExit else raised.exc_value)


def _sending(caller: FrameType, *_: Any, **__: Any) -> None:
    heartbeat = latest.get(threading.get_ident())
    if heartbeat is None or not stacks.has_returned(heartbeat.stack, stacks.positions(caller)):
        return
    # Above us is the queue's `put`, and above that `Pool`'s worker loop or `ProcessPoolExecutor`'s.
    worker = caller.f_back and caller.f_back.f_back
    match dict(worker.f_locals) if worker else {}:
        case {"result": (False, object(exc=error)), "job": _} | {"exception": object(exc=error)}:
            task_returned(heartbeat.thread, error)
        case _:
            task_returned(heartbeat.thread)


def _write(heartbeat: Heartbeat, ending: End) -> None:
    heartbeat.written_end = ending
    heartbeat.write(ending)


def _failure(heartbeat: Heartbeat, error: BaseException) -> End:
    if isinstance(error, SystemExit):
        return End(how="exception", exception="SystemExit", status=_status_of(error.code))
    heartbeat.write(MemoryPeaks(step=heartbeat.next_step, peaks=memory_peaks()))
    return End(how="exception", exception=_name_of(error))


def _status_of(code: object) -> int:
    return 0 if code is None else int(code) if isinstance(code, int) else 1


def _name_of(error: BaseException) -> str:
    """The message stays out of the recording, since it can hold a path or training text."""
    name, message = type(error).__name__, str(error).lower()
    if isinstance(error, MemoryError) or name == "OutOfMemoryError":
        return f"{name} (out of memory)"
    kind = next((kind for kind, phrases in _ERROR_KINDS.items() if any(p in message for p in phrases)), None)
    kind = lasting_fault(error) or kind
    return f"{name} ({kind})" if kind else name
