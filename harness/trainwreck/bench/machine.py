"""The hardware and the versions that a run of the bench uses."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import psutil

from trainwreck.bench.sources import TRAINING_LIBRARIES
from trainwreck.errors import InputError
from trainwreck.version import __version__

_LIST_GPUS = """
import json, torch
print(json.dumps([torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]))
"""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def gpus() -> list[str]:
    """The names of the CUDA devices, asked in another process because this one never imports torch."""
    asked = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True, check=False)
    return json.loads(asked.stdout.splitlines()[-1]) if asked.returncode == 0 else []


def allowed_gpus() -> list[str]:
    """As the user's variable names them, by index or by UUID. CUDA stops at the first that it cannot find."""
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in visible.split(",")][: len(gpus())]
    return [str(index) for index in range(len(gpus()))]


def memory_in_use(pid: int | None = None) -> int:
    """Bytes held by a process and all below it. A page that several share counts once, on Linux."""
    total, top = 0, psutil.Process(pid)
    for process in (top, *top.children(recursive=True)):
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total


def require(packages: Iterable[str], purpose: str) -> None:
    if missing := sorted(name for name in set(packages) if find_spec(name) is None):
        raise InputError(
            f"{purpose} needs {', '.join(missing)}. "
            "Install the extra `cases`; in a checkout, that is pip install '.[cases]'"
        )


def today() -> str:
    return datetime.now(UTC).date().isoformat()


def hardware(device: str) -> str:
    memory = psutil.virtual_memory().total / 2**30
    return ", ".join([*(gpus() if device == "cuda" else []), _cpu(), f"{cores()} cores", f"{memory:.0f} GiB"])


def system() -> str:
    return f"{platform.system()} {platform.machine()}"


@cache
def library_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in (*TRAINING_LIBRARIES, "tokenizers", "numpy"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def versions() -> dict[str, str]:
    return {"trainwreck": __version__} | library_versions()


def _cpu() -> str:
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return named[1]
    return platform.processor() or platform.machine()
