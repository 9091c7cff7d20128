"""Starts the fork server, keeps its slots full, and leaves no process behind."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from trainwreck.bench.gpus import with_gpus
from trainwreck.bench.job import MAY_DOWNLOAD, Job
from trainwreck.bench.processes import ALONE_AND_OFFLINE, LAUNCHER_SETTINGS, end_session, memory_in_use
from trainwreck.errors import InputError

_MEMORY_EVERY_SECONDS = 1.0


def run_jobs(
    jobs: Sequence[Job], slots: int, imports: Sequence[str], log: Path, ended: Callable[[Job], Sequence[Job]]
) -> int:
    """Run `jobs`, and those that `ended` returns as each one ends. Returns the peak memory in bytes."""
    waiting = list(jobs)
    running: list[Job] = []
    peak, measured_at = 0, 0.0
    with _server(imports, jobs[0].device, log) as server:
        while waiting or running:
            # Wide jobs go last, so that slots stand empty for them only once.
            for job in sorted(waiting, key=lambda job: job.ranks):
                if not running or sum(other.ranks for other in running) + job.ranks <= slots:
                    waiting.remove(job)
                    running.append(with_gpus(job, running))
                    server.send(running[-1])
            if server.poll(_MEMORY_EVERY_SECONDS):
                job = server.recv()
                running.remove(job)
                waiting += ended(job)
            if time.monotonic() - measured_at >= _MEMORY_EVERY_SECONDS:
                peak, measured_at = max(peak, memory_in_use()), time.monotonic()
    return peak


@contextmanager
def _server(imports: Sequence[str], device: str, log: Path) -> Iterator[Connection]:
    ours, theirs = Pipe()
    with theirs, log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "trainwreck.bench.server", str(theirs.fileno()), *imports],
            env=_environment(device),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        yield ours
    except (EOFError, ConnectionError):
        raise InputError(
            f"the process that starts the arms died; see {log}, then go on with --resume"
        ) from None
    finally:
        # A second Ctrl-C waits until the first has cleaned up.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        end_session(process.pid)
        process.wait()
        ours.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _environment(device: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_SETTINGS)}
    offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    online = offline.upper() not in ("1", "ON", "YES", "TRUE")
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return inherited | ALONE_AND_OFFLINE | no_gpu | {MAY_DOWNLOAD: "1" if online else ""}
