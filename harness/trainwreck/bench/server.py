"""The fork server: imports the training libraries once, then forks each rank of each job that it is sent.

It runs no tensor operation and never touches CUDA, so each child starts as a fresh process would.
Nothing imports this module: `pool` starts it, in a session of its own.
"""

import gc
import os
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

from trainwreck.bench.child import LOOPBACK, become_rank
from trainwreck.bench.job import Job, Receipt, write_receipt
from trainwreck.bench.processes import end_group, end_session, import_ahead
from trainwreck.bench.sources import IMPORTED_LATE

_POLL_SECONDS = 0.02


@dataclass
class _Running:
    job: Job
    started: float
    ranks: dict[int, int]  # of the processes still running, by id
    cpu_seconds: float = 0.0
    error: str | None = None
    checks: tuple[Job, Receipt] | None = None  # the job that it is the `check` of, and how that ended


def serve(bench: Connection, imports: list[str]) -> None:
    import_ahead(imports)
    for library, names in IMPORTED_LATE.items():
        if library in sys.modules:
            import_ahead(names)
    gc.freeze()  # a collection in a child would otherwise copy every page that the libraries fill
    running: list[_Running] = []
    while True:
        if bench.poll(_POLL_SECONDS):
            running.append(_start(bench.recv(), bench))
        for entry in list(running):
            _tend(entry)
            if not entry.ranks:
                running.remove(entry)
                job, receipt = _ending(entry)
                if entry.job.is_checked and not receipt.error and job.saw_training:
                    running.append(replace(_start(job.check, bench), checks=(job, receipt)))
                else:
                    write_receipt(job, receipt)
                    bench.send(job)


def _start(job: Job, bench: Connection) -> _Running:
    if job.folder.exists():
        shutil.rmtree(job.folder)
    job.output.mkdir(parents=True)
    if not job.tool:
        job.recording.mkdir()
    if job.is_check:  # one log for both, so that its end tells why either failed
        job.log.symlink_to(Path("..") / job.log.name)
    job.log.touch()
    entry = _Running(job, time.monotonic(), {})
    sys.stdout.flush()
    store = socket.create_server((LOOPBACK, 0)) if job.ranks > 1 else None
    for rank in range(job.ranks):
        pid = os.fork()
        if not pid:
            bench.close()
            become_rank(job, rank, store)
        os.setpgid(pid, pid)
        entry.ranks[pid] = rank
    if store:
        store.close()
    return entry


def _tend(entry: _Running) -> None:
    """Collect the ranks that have ended. One that fails takes the rest along: they would wait for it."""
    if time.monotonic() - entry.started > entry.job.time_limit:
        entry.error = entry.error or f"still running at the time limit of {entry.job.time_limit:g} s"
    for pid, rank in list(entry.ranks.items()):
        if entry.error:
            end_group(pid)
        ended, status, usage = os.wait4(pid, os.WNOHANG)
        if not ended:
            continue
        end_group(pid)
        del entry.ranks[pid]
        entry.cpu_seconds += usage.ru_utime + usage.ru_stime
        if (code := os.waitstatus_to_exitcode(status)) and not entry.error:
            how = f"exit status {code}" if code > 0 else f"signal {-code} ({signal.strsignal(-code)})"
            entry.error = f"{f'rank {rank} ' if entry.job.ranks > 1 else ''}ended with {how}"


def _ending(entry: _Running) -> tuple[Job, Receipt]:
    """The times are those of the watched run alone, as they are set against the plain run's."""
    if entry.checks:
        job, receipt = entry.checks
        return job, replace(receipt, error=entry.error and f"under check, {entry.error}")
    seconds = round(time.monotonic() - entry.started, 1)
    return entry.job, Receipt(entry.job.fingerprint, seconds, round(entry.cpu_seconds, 1), entry.error)


if __name__ == "__main__":
    try:
        with suppress(EOFError, ConnectionError):  # the bench is gone
            serve(Connection(int(sys.argv[1])), sys.argv[2:])
    finally:
        end_session(os.getpid())
