"""Finds the files of one watcher's job, in a folder where other jobs record too."""

import contextlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from trainwreck.run import folder
from trainwreck.run.recording.process import RankLog

_JOB = re.compile(rb'"job":"([0-9a-f]+)"')
_CLOCK_SLACK_SECONDS = 600
_SETTLED_SECONDS = 3.0  # a folder's modification time may be coarser than the gap between two new files


class OwnFiles:
    """Our own processes' files, and those of their fellow ranks where each rank or node has its own watcher."""

    def __init__(self, out: Path, watcher: str) -> None:
        self._out, self._watcher = out, watcher
        self._began = time.time()
        self._listed: tuple[int, float] = (0, 0.0)  # the folder's modification time, and when we first saw it
        self._files: dict[Path, folder.Writer] = {}
        self._scanned: dict[Path, int] = {}
        self._by_job: dict[str, set[Path]] = {}

    def own(self) -> list[Path]:
        changed = self._out.stat().st_mtime_ns
        if changed != self._listed[0]:
            self._listed = changed, time.monotonic()
        if time.monotonic() <= self._listed[1] + _SETTLED_SECONDS:
            self._files = folder.writers(self._out)
        return [path for path, writer in self._files.items() if writer.watcher == self._watcher]

    def is_own(self, log: RankLog) -> bool:
        return f"-{self._watcher}-" in log.stem.name

    def fellows(self, logs: Iterable[RankLog]) -> tuple[set[Path], set[str]]:
        """The other watchers' files of the jobs that we are to judge, and the jobs that we leave to others.

        A job is judged by the watcher of its lowest rank in this folder.
        """
        jobs: dict[str, dict[int, RankLog]] = {}
        for log in filter(self.is_own, logs):
            jobs.setdefault(log.job, {})[log.rank] = log
        paths, left = set(), set()
        for job, ranks in jobs.items():
            if len(ranks) + len(self._by_job.get(job, ())) < max(log.world_size for log in ranks.values()):
                self._scan()
            others = self._by_job.get(job, set())
            if any(self._files[path].rank < min(ranks) for path in others if path in self._files):
                left.add(job)
            else:
                paths |= others
        return paths, left

    def stop_files(self, job: str) -> set[Path]:
        """One for each other watcher of the job."""
        watchers = {self._files[path].watcher for path in self._by_job.get(job, ()) if path in self._files}
        return {folder.stop_file(self._out, watcher) for watcher in watchers}

    def _scan(self) -> None:
        """Looks for the names of jobs in the other files, without parsing their lines."""
        for path, writer in self._files.items():
            if writer.watcher == self._watcher:
                continue
            # Another job's file is not ours to rely on.
            with contextlib.suppress(OSError), path.open("rb") as file:
                if os.fstat(file.fileno()).st_mtime < self._began - _CLOCK_SLACK_SECONDS:
                    continue
                file.seek(self._scanned.get(path, 0))
                while lines := b"".join(file.readlines(2**20)):
                    self._scanned[path] = file.tell() - len(lines.rpartition(b"\n")[2])
                    for job in _JOB.findall(lines):
                        self._by_job.setdefault(job.decode(), set()).add(path)
