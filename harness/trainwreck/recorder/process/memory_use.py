"""How much memory this process has used at its peak, on the host and on each device, and how much there is."""

import contextlib
import functools
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trainwreck.run.records.base import Record
from trainwreck.run.records.memory import MemoryPeaks, Peak

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_GROWTH = 1.02  # by which a peak must have grown, to be written again
_EVERY_SECONDS = 1.0  # asking costs a small model a hundredth of its step


class MemoryGauge:
    def __init__(self, write: Callable[[Record], None]) -> None:
        self._write = write
        self._written: dict[str, int] = {}
        self._in_use: dict[str, int] = {}
        self._due = 0.0

    def in_use(self, step: int) -> dict[str, int]:
        """As it was within the last second. Also writes the peaks, where one has grown."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _EVERY_SECONDS
            peaks = memory_peaks()
            if any(peak.bytes > _GROWTH * self._written.get(peak.place, 0) for peak in peaks):
                self._written = {peak.place: peak.bytes for peak in peaks}
                self._write(MemoryPeaks(step=step, peaks=peaks))
            self._in_use = {"host_bytes": _resident_bytes() or peaks[0].bytes}
            if len(peaks) > 1:
                self._in_use["device_bytes"] = sys.modules["torch"].cuda.memory_allocated()
        return self._in_use


def memory_peaks() -> list[Peak]:
    host = Peak(place="host", bytes=peak_bytes(resource.RUSAGE_SELF), limit_bytes=_host_limit())
    return [host, *_devices()]


def peak_bytes(who: int) -> int:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def out_of_memory_kills() -> int:
    """How many processes of our control group the kernel has killed for memory. 0 where it does not say."""
    for text in _cgroup_files("memory.events", "memory.oom_control"):
        counts = dict(line.split(maxsplit=1) for line in text.splitlines() if " " in line)
        return int(counts.get("oom_kill", 0))
    return 0


def _resident_bytes() -> int | None:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    except OSError:
        return None


@functools.cache
def _host_limit() -> int:
    """Slurm and containers set theirs on a control group, which may be a parent of ours."""
    limits = [int(text) for text in _cgroup_files("memory.max", "memory.limit_in_bytes") if text.isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * resource.getpagesize(), *limits])


def _cgroup_files(version_2: str, version_1: str) -> Iterator[str]:
    """From our own group upwards."""
    lines = []
    with contextlib.suppress(OSError):
        lines = OWN_CGROUPS.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):
            group, name = Path(path.lstrip("/")), version_1 if controllers else version_2
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError):
                    yield (CGROUPS / controllers / folder / name).read_text().strip()


def _devices() -> Iterator[Peak]:
    """The allocator's own counts. Asking makes no device wait, and no context on one that is not in use."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return
    with contextlib.suppress(RuntimeError):  # after a device-side assert, any call may raise
        for index in range(torch.cuda.device_count()):
            if peak := torch.cuda.max_memory_allocated(index):
                limit = torch.cuda.get_device_properties(index).total_memory
                yield Peak(place=f"cuda:{index}", bytes=peak, limit_bytes=limit)
