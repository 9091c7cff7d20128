"""The experiment that this process is part of, under `trainwreck why`. Nothing else ever alters a run."""

import functools
import os
import random
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainwreck.recorder.process.imports import when_imported
from trainwreck.recorder.process.options import Experiment
from trainwreck.sandbox.inside import replacing


@dataclass
class Heard:
    """What the patched functions have done since the last look."""

    autocast: str | None = None
    rate: float | None = None
    clipped_by: float | None = None
    checkpointing: bool = False
    casts: dict[tuple[str, int], Any] = field(default_factory=dict)  # lines that asked for half precision
    drawn: list[Any] = field(default_factory=list)  # the first indices of the loader that drew last


current = Experiment()
heard = Heard()


def begin(experiment: Experiment) -> None:
    """A script that sets no seed gets one, so that two of its runs differ by the change alone."""
    global current
    current = experiment
    if experiment.change == "no-compile":
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    random.seed(_seed())
    when_imported("numpy.random", lambda module: module.seed(_seed()))
    when_imported("torch", lambda module: module.manual_seed(_seed()))


def around(change: Callable[..., Any]) -> Callable[[Any, str], None]:
    """Makes the installer for `change`, which gets the library's function and decides whether and how to call it."""
    return functools.partial(replacing.around, call=change)


def _seed() -> int:
    """Ranks differ, as they do with no seed."""
    ranks = [os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID")]
    spawning = sys.modules.get("multiprocessing.process")
    name = spawning.current_process().name if spawning and not any(ranks) else "MainProcess"
    return zlib.crc32(repr((current.seed, ranks, name)).encode())
