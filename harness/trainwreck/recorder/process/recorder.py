"""What the integrations talk to: this process's runs, and the loop of the thread that is calling."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, TypeVar

from trainwreck.recorder.loading import origins
from trainwreck.recorder.loop.loop import Loop
from trainwreck.recorder.loop.runs import Runs
from trainwreck.recorder.process import forward_hook
from trainwreck.recorder.process.guard import Guard
from trainwreck.recorder.process.options import Options
from trainwreck.recorder.process.stop import Stopper
from trainwreck.run.records.progress import How

P = ParamSpec("P")
T = TypeVar("T")


class Recorder:
    def __init__(self, options: Options) -> None:
        origins.stepped_optimizers.clear()  # those of an earlier recording may not have been collected yet
        self.options = options
        self.guard = Guard()
        self.runs = Runs(options, self.guard)
        self._stopper = Stopper(options)
        self._local = threading.local()
        self._loops: dict[threading.Thread, Loop] = {}

    def change(self, options: Options) -> None:
        """For the runs that begin from here on."""
        self.options = options
        self._stopper.stop_file = Path(options.stop_file) if options.stop_file else None
        self.runs.change(options)

    @property
    def loop(self) -> Loop:
        try:
            return self._local.loop
        except AttributeError:
            for thread in [thread for thread in list(self._loops) if _has_ended(thread)]:
                self.guard("ending", self._loops.pop(thread).end, "finished")
            self._local.loop = self._loops[threading.current_thread()] = Loop(self.runs, self._stopper)
            return self._local.loop

    def is_free(self) -> bool:
        """Whether what is being called is the script's own doing, and not part of something already heard."""
        return not forward_hook.in_backward_pass() and not self.loop.busy

    def occupied(self) -> "Occupied":
        return Occupied(self.loop)

    def aside(self, part: str, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Do an integration's own work, guarded and unrecorded."""
        with self.occupied():
            result = self.guard(part, work, *args, **kwargs)
        if self.runs.all:
            self.runs.all[-1].run.report_blind_spots(self.guard)
        return result

    def stop(self) -> NoReturn:
        self.end_runs("stopped")
        self._stopper.stop()

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error = None
        self.end_runs("exception" if error else "finished", error)

    def end_runs(self, how: How, error: BaseException | None = None) -> None:
        with self.occupied():
            self.guard("notes", self.runs.write_what_is_left)
            for thread, loop in list(self._loops.items()):
                ending = ("finished", None) if _has_ended(thread) else (how, error)
                self.guard("ending", loop.end, *ending)
            for run_recorder in self.runs.all:
                self.guard("ending", run_recorder.end, how, error)


def _has_ended(thread: threading.Thread) -> bool:
    # While `atexit` handlers run, the main thread already counts as dead.
    return not thread.is_alive() and thread is not threading.main_thread()


class Occupied:
    """No forward pass, backward pass or update in here is recorded."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def __enter__(self) -> Loop:
        self._was_busy, self._loop.busy = self._loop.busy, True
        forward_hook.step_aside()
        return self._loop

    def __exit__(self, *_: Any) -> None:
        self._loop.busy = self._was_busy
        forward_hook.come_back()
