"""Runs a case's or a solver's code in a forked process, within limits. This process is the one that imports."""

import atexit
import math
import os
import pkgutil
import resource
import runpy
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trainwreck.bench.processes import Forked, Work, alone, import_ahead
from trainwreck.bench.tasks.spec import SEED

MOST_MEMORY, LARGEST_FILE = 8 * 2**30, 2**30
_GRACE_SECONDS = 10
_TAIL_BYTES = 2000


def load_libraries(imports: Iterable[str]) -> None:
    environment = alone()
    os.environ.clear()
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    with _silenced(1), _silenced(2):
        import_ahead(dict.fromkeys(imports))


def run_forked(
    work: Work, folder: Path, time_limit: float, objection: Callable[[], str | None] = lambda: None
) -> tuple[str | None, str]:
    """Why the work did not end well, or None; and the last that it printed."""

    def confined() -> None:
        signal.alarm(math.ceil(time_limit) + _GRACE_SECONDS)  # ends it even if we are killed
        for limit, most in ((resource.RLIMIT_DATA, MOST_MEMORY), (resource.RLIMIT_FSIZE, LARGEST_FILE)):
            with suppress(ValueError):  # it is lower already
                resource.setrlimit(limit, (most, most))
        sys.dont_write_bytecode = True
        os.environ["HF_DATASETS_CACHE"] = cache = str(Path(scratch, "datasets"))
        if "datasets" in sys.modules:
            sys.modules["datasets"].config.HF_DATASETS_CACHE = cache
        atexit._clear()
        work()

    with (
        TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        (log := Path(scratch, "log.txt")).open("a+b") as printed,  # held, as the work could delete it
    ):
        failure = Forked([confined], folder, log, time_limit, own_session=True).wait(objection)
        printed.seek(max(0, printed.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return failure, printed.read().decode(errors="replace").strip()


def call_in_case(script: Path, function: str, arm: str) -> Any:
    from transformers import set_seed

    arguments = pkgutil.resolve_name("trainwreck.kit.script:Arguments")
    defined = runpy.run_path(str(script))
    set_seed(SEED)
    return defined[function](arguments(arm, SEED, Path.cwd(), "cpu", None, None))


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
