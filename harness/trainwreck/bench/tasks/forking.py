"""Imports the training libraries once, and runs each piece of work in a forked process of its own."""

import atexit
import gc
import math
import multiprocessing
import os
import pkgutil
import random
import resource
import runpy
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TypeVar

from trainwreck.bench.processes import ALONE_AND_OFFLINE, LAUNCHER_SETTINGS, end_session, import_ahead
from trainwreck.bench.tasks.spec import SEED

Item = TypeVar("Item")
Answer = TypeVar("Answer")
MOST_MEMORY, LARGEST_FILE = 8 * 2**30, 2**30
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 10
_TAIL_BYTES = 2000


def load_libraries(imports: Iterable[str]) -> None:
    """For a process that has run no tensor operation, and will run none."""
    for name in [name for name in os.environ if name.startswith(LAUNCHER_SETTINGS)]:
        del os.environ[name]
    os.environ.update(ALONE_AND_OFFLINE, CUDA_VISIBLE_DEVICES="")
    with _silenced(1), _silenced(2):
        import_ahead(dict.fromkeys(imports))
    gc.freeze()  # a collection in a child would otherwise copy every page that the libraries fill


def side_by_side(work: Callable[[Item], Answer], items: Iterable[Item], jobs: int) -> Iterator[Answer]:
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"))
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def run_forked(
    work: Callable[[], object],
    folder: Path,
    log: Path,
    time_limit: float,
    objection: Callable[[], str | None] = lambda: None,
) -> str | None:
    """Why the work did not end well, or None. It is stopped as soon as there is an `objection`."""
    sys.stdout.flush()
    deadline = time.monotonic() + time_limit
    if not (pid := os.fork()):
        signal.alarm(math.ceil(time_limit) + _GRACE_SECONDS)  # ends it even if we are killed
        _become(work, folder, log)
    status = None
    try:
        while status is None and not objection():
            if time.monotonic() > deadline:
                return f"was still running after {time_limit:g} s"
            time.sleep(_POLL_SECONDS)
            ended, reported = os.waitpid(pid, os.WNOHANG)
            status = os.waitstatus_to_exitcode(reported) if ended else None
    finally:
        end_session(pid)
        if status is None:
            os.waitpid(pid, 0)
    if (objected := objection()) or not status:
        return objected
    return f"ended with exit status {status}" if status > 0 else f"was ended by signal {-status}"


def run_script(script: str) -> None:
    """As `python SCRIPT` does."""
    sys.argv = [script]
    sys.path.insert(0, str(Path.cwd()))
    runpy.run_path(str(Path(script).absolute()), run_name="__main__")


def call_in_case(script: Path, function: str, arm: str) -> Any:
    from transformers import set_seed

    arguments = pkgutil.resolve_name("trainwreck.kit.script:Arguments")(
        arm, SEED, Path.cwd(), "cpu", None, None
    )
    defined = runpy.run_path(str(script))
    set_seed(SEED)
    return defined[function](arguments)


def tail(log: BinaryIO) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return log.read().decode(errors="replace").strip()


def _become(work: Callable[[], object], folder: Path, log: Path) -> NoReturn:
    status = 1
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(folder)
        for limit, most in ((resource.RLIMIT_DATA, MOST_MEMORY), (resource.RLIMIT_FSIZE, LARGEST_FILE)):
            with suppress(ValueError):  # it is lower already
                resource.setrlimit(limit, (most, most))
        random.seed()
        sys.dont_write_bytecode = True
        os.environ["HF_DATASETS_CACHE"] = cache = str(log.parent / "datasets")
        if "datasets" in sys.modules:
            sys.modules["datasets"].config.HF_DATASETS_CACHE = cache
        atexit._clear()
        try:
            work()
        except SystemExit as stop:
            if stop.code:
                raise
        atexit._run_exitfuncs()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)


@contextmanager
def _silenced(descriptor: int) -> Iterator[None]:
    """Some libraries print as they are imported, and standard output may have to hold JSON alone."""
    sys.stdout.flush()
    kept = os.dup(descriptor)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, descriptor)
        os.close(kept)
