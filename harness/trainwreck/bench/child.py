"""What a forked process does as one rank of a job."""

import json
import os
import runpy
import signal
import socket
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import Pipe
from pathlib import Path
from subprocess import CalledProcessError
from types import SimpleNamespace
from typing import Any

from trainwreck.analysis.defaults import DEFAULT_STEPS
from trainwreck.bench.job import MAY_DOWNLOAD, Job
from trainwreck.bench.processes import Forked, run_script
from trainwreck.bench.trainer_logs import keeping_logs
from trainwreck.recorder.process.attach import attach, finish
from trainwreck.recorder.process.imports import when_imported
from trainwreck.recorder.process.options import Options

LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_stores: list[object] = []  # one serves for as long as it is held


def run_rank(job: Job, rank: int, gpus: Sequence[str], listener: socket.socket | None) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if listener:
        _join_ranks(job, rank, listener)
    if job.arm is None:
        job.models.write_text(json.dumps(_reach_downloads(job) if job.downloads else {}), encoding="utf-8")
        with _building_in_forks(job):
            run_script(job.script, *job.argv)
        return
    with keeping_logs(job.folder):
        if job.tool:
            from trainwreck.bench.scoreboard.child import run_under_tool

            run_under_tool(job, job.tool)
        else:
            _run_recorded(job)


def _run_recorded(job: Job) -> None:
    """What `watch` or `check` does to a script, in this process, which has the libraries loaded already."""
    as_check: dict[str, Any] = {"probes": True, "max_steps": DEFAULT_STEPS} if job.is_check else {}
    attach(Options(str(job.recording), **as_check))
    try:
        run_script(job.script, *job.argv)
    finally:
        finish(sys.exception())


@contextmanager
def _building_in_forks(job: Job) -> Iterator[None]:
    """`kit.cache` starts `python -m` for each base model, and the imports take about as long as the training.

    It gets a fork in its place, from a process that is split off before the script can change anything.
    """
    ours, theirs = Pipe()

    def build(command: list[str], environment: dict[str, str]) -> None:
        os.environ.update(environment)
        sys.argv = command[2:]
        runpy.run_module(command[2], run_name="__main__")

    def run(command: list[str], env: dict[str, str], check: bool) -> None:
        ours.send((command, env))
        if ours.recv():
            raise CalledProcessError(1, command)

    if not (builder := os.fork()):
        ours.close()
        with suppress(BaseException):
            while True:
                forked = Forked([partial(build, *theirs.recv())], job.folder, job.log, job.time_limit)
                theirs.send(forked.wait())
        os._exit(0)
    theirs.close()
    when_imported(
        "trainwreck.kit.cache", lambda cache: setattr(cache, "subprocess", SimpleNamespace(run=run))
    )
    try:
        yield
    finally:
        os.kill(builder, signal.SIGKILL)
        os.waitpid(builder, 0)


def _reach_downloads(job: Job) -> dict[str, str]:
    """Go online, and find the revision of each repository, on the Hub or else in its cache."""
    from huggingface_hub import constants, hf_hub_download

    if os.environ.get(MAY_DOWNLOAD):
        del os.environ["HF_HUB_OFFLINE"]
        constants.HF_HUB_OFFLINE = False
    revisions = {}
    for repository in job.downloads:
        try:
            revisions[repository] = Path(hf_hub_download(repository, "config.json")).parent.name
        except Exception as error:
            traceback.print_exc()
            sys.exit(f"{repository}: {type(error).__name__}: {' '.join(str(error).split())}")
    return revisions


def _join_ranks(job: Job, rank: int, listener: socket.socket) -> None:
    """Set what torchrun sets. Rank 0 hosts the store on our socket; torch's would bind every address."""
    port = listener.getsockname()[1]
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(job.ranks),
        LOCAL_WORLD_SIZE=str(job.ranks),
        MASTER_ADDR=LOOPBACK,
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME=_LOOPBACK_INTERFACE,
        NCCL_SOCKET_IFNAME=_LOOPBACK_INTERFACE,
        TORCHELASTIC_USE_AGENT_STORE="True",
        TORCHELASTIC_RESTART_COUNT="0",
    )
    if rank:
        listener.close()
        return
    from torch.distributed import TCPStore

    _stores.append(
        TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    )
