"""The processes of one run of the bench: their environment, their memory and their end."""

import os
import pkgutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

LAUNCHER_SETTINGS = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "TRAINWRECK_WATCH")
ALONE_AND_OFFLINE = {
    # glibc otherwise maps and unmaps each large tensor, and the page faults cost more than the arithmetic.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1000000000",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "TQDM_DISABLE": "1",
}
_PAUSE_SECONDS = 0.01


def import_ahead(names: Iterable[str]) -> None:
    """Before forking. Each name is `module` or `module:name`."""
    for name in names:
        with suppress(Exception):  # the child that needs it fails with the reason in its own log
            pkgutil.resolve_name(name)


def end_session(leader: int) -> None:
    """Kill every process in the session, even where its leader is already dead."""
    _end(os.getsid, leader)


def end_group(leader: int) -> None:
    _end(os.getpgid, leader)


def memory_in_use() -> int:
    """Bytes held by this process and all below it. A page that several share counts once, on Linux."""
    total, this = 0, psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total


def _end(leader_of: Callable[[int], int], leader: int) -> None:
    while doomed := _members(leader_of, leader):
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(_PAUSE_SECONDS)


def _members(leader_of: Callable[[int], int], leader: int) -> set[psutil.Process]:
    """With their descendants, which a launcher may have put in sessions of their own."""
    members = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid not in (0, os.getpid()) and leader_of(pid) == leader:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    members |= {process, *process.children(recursive=True)}
    return members
