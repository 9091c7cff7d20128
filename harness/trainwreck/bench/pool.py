"""What the fork server does with jobs: it forks the ranks of each, and writes its receipt."""

import os
import shutil
import socket
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainwreck.bench.child import LOOPBACK, run_rank
from trainwreck.bench.job import Job, Receipt
from trainwreck.bench.machine import memory_in_use
from trainwreck.bench.processes import Forked, import_ahead
from trainwreck.bench.server import Steps, Turn, in_turn, progress
from trainwreck.bench.sources import imported_late
from trainwreck.recorder.integrations.inventory import PATCHES, resolve

_MEMORY_EVERY_SECONDS = 1.0


def run_all(
    jobs: Mapping[Job, Sequence[Job]], slots: int, imports: Sequence[str], gpus: Sequence[str]
) -> Iterator[str | int | None]:
    """See `suite.run_jobs`, which has the server run this."""
    if imports:  # there are none for a GPU, and the recorder's parts would bring torch
        _import(imports)
    total, done, users = len(jobs) + sum(map(len, jobs.values())), 0, Counter[str]()

    def steps(job: Job) -> Steps:
        nonlocal done
        # With more in sight than it wants, Trainer would use DataParallel.
        own = sorted(gpus, key=users.__getitem__)[: job.wanted_gpus]
        users.update(own)
        receipt = yield from _run_and_check(job, own)
        users.subtract(own)
        receipt.write(job.folder)
        followers = jobs.get(job, ())
        if not receipt.error:
            waiting.extend(Turn(one.ranks, steps(one)) for one in followers)
        done += 1 + len(followers) if receipt.error else 1
        how = f"{receipt.seconds:g} s" + (f", {receipt.error}" if receipt.error else "")
        yield progress(done, total, f"{job.case}: {job.name} ({how})")

    waiting = [Turn(job.ranks, steps(job)) for job in jobs]
    peak, measured_at = 0, 0.0
    for line in in_turn(waiting, slots):
        yield line
        if time.monotonic() - measured_at >= _MEMORY_EVERY_SECONDS:
            peak, measured_at = max(peak, memory_in_use(os.getppid())), time.monotonic()
    yield peak


def _import(imports: Sequence[str]) -> None:
    """With the parts of the recorder that each arm would import for those libraries."""
    import_ahead(imports)
    import_ahead(imported_late(sys.modules))
    for patch in PATCHES:
        if patch.module in sys.modules:
            with suppress(Exception):  # the recorder says so in each arm
                resolve(patch.listener)


def _run_and_check(job: Job, gpus: Sequence[str]) -> Generator[None, None, Receipt]:
    """The times are those of the watched run alone, as they are set against the plain run's."""
    receipt = yield from _run(job, gpus)
    if job.is_checked and not receipt.error and job.saw_training:
        checked = yield from _run(job.check, gpus)
        return replace(receipt, error=checked.error and f"under check, {checked.error}")
    return receipt


def _run(job: Job, gpus: Sequence[str]) -> Generator[None, None, Receipt]:
    if job.folder.exists():
        shutil.rmtree(job.folder)
    job.output.mkdir(parents=True)
    if not job.tool:
        job.recording.mkdir()
    if job.is_check:  # one log for both, so that its end tells why either failed
        job.log.symlink_to(Path("..") / job.log.name)
    store = socket.create_server((LOOPBACK, 0)) if job.ranks > 1 else None
    ranks = [partial(run_rank, job, rank, gpus, store) for rank in range(job.ranks)]
    forked = Forked(ranks, job.folder, job.log, job.time_limit)
    if store:
        store.close()
    while forked.poll():
        yield
    seconds = time.monotonic() - forked.started
    return Receipt(job.fingerprint, round(seconds, 1), round(forked.cpu_seconds, 1), forked.error)
