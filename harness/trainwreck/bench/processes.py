"""Forks work from a process that has imported the libraries, and leaves no process behind.

Each exported task holds a copy, so it imports nothing else of ours.
"""

import atexit
import gc
import multiprocessing
import os
import pkgutil
import runpy
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

import psutil

Item = TypeVar("Item")
Answer = TypeVar("Answer")
Work = Callable[[], object]
POLL_SECONDS = 0.02
_OF_A_LAUNCHER = (
    "RANK",
    "LOCAL_",
    "WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
    "ACCELERATE_",
    "TRAINWRECK_WATCH",
)
_ALONE = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "TQDM_DISABLE": "1",
}


def alone() -> dict[str, str]:
    """This environment, for a process that has one thread and is part of no other run."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_OF_A_LAUNCHER)} | _ALONE


def import_ahead(names: Iterable[str]) -> None:
    """For a process that will fork, and so runs no tensor operation. Each name is `module` or `module:name`."""
    for name in names:
        with suppress(Exception):  # the child that needs it fails with the reason in its own log
            pkgutil.resolve_name(name)
    with suppress(Exception):  # since version 5, the first model that is loaded compiles a thousand patterns
        sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("")
    gc.freeze()  # a collection in a child would otherwise copy every page that the libraries fill


class Forked:
    """A process for each of `ranks`, in a group or a session of its own. Setting `error` ends them all."""

    def __init__(
        self, ranks: Sequence[Work], folder: Path, log: Path, time_limit: float, own_session: bool = False
    ) -> None:
        self.started, self.time_limit, self.cpu_seconds = time.monotonic(), time_limit, 0.0
        self.error: str | None = None
        self.running: dict[int, str] = {}  # by id, what to call each in an error
        sys.stdout.flush()
        for rank, work in enumerate(ranks):
            if not (pid := os.fork()):
                _become(work, folder, log, own_session)
            self.running[pid] = f"rank {rank} " if len(ranks) > 1 else ""

    def poll(self) -> bool:
        """Whether any is still running. One that fails takes the rest along: they would wait for it."""
        if time.monotonic() - self.started > self.time_limit:
            self.error = self.error or f"was still running at the time limit of {self.time_limit:g} s"
        for pid, name in list(self.running.items()):
            if self.error:
                end_all(pid)
            ended, status, usage = os.wait4(pid, os.WNOHANG)
            if not ended:
                continue
            end_all(pid)
            del self.running[pid]
            self.cpu_seconds += usage.ru_utime + usage.ru_stime
            if code := os.waitstatus_to_exitcode(status):
                how = f"exit status {code}" if code > 0 else f"signal {-code} ({signal.strsignal(-code)})"
                self.error = self.error or f"{name}ended with {how}"
        return bool(self.running)

    def wait(self, objection: Callable[[], str | None] = lambda: None) -> str | None:
        """Why the work did not end well, or None. It is stopped as soon as there is an `objection`."""
        try:
            while self.poll():
                time.sleep(POLL_SECONDS)
                self.error = self.error or objection()
        finally:
            for pid in self.running:
                end_all(pid)
        return objection() or self.error


def run_script(script: Path, *arguments: str) -> None:
    """As `python SCRIPT` does."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.absolute().parent))
    runpy.run_path(str(script.absolute()), run_name="__main__")


def side_by_side(work: Callable[[Item], Answer], items: Iterable[Item], jobs: int) -> Iterator[Answer]:
    if jobs == 1:
        yield from map(work, items)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"))
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def end_all(leader: int) -> None:
    """Kill every process in the group or session, even where its leader is already dead."""
    while doomed := _followers(leader):
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(POLL_SECONDS / 2)


def _followers(leader: int) -> set[psutil.Process]:
    """With their descendants, which a launcher may have put in sessions of their own."""
    members = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid not in (0, os.getpid()) and leader in (os.getpgid(pid), os.getsid(pid)):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    members |= {process, *process.children(recursive=True)}
    return members


def _become(work: Work, folder: Path, log: Path, own_session: bool) -> NoReturn:
    status = 1
    try:
        os.setsid() if own_session else os.setpgrp()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(folder)
        status = _exit_status(work)
        atexit._run_exitfuncs()  # without the rest of an orderly exit, which takes a second with torch loaded
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(status)


def _exit_status(work: Work) -> int:
    try:
        work()
    except SystemExit as stop:
        if stop.code in range(256):
            return int(stop.code or 0)
        if stop.code is not None:  # a message, or a number that `os._exit` could refuse
            print(stop.code, file=sys.stderr)
            return 1
    return 0
