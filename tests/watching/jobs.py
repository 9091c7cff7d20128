"""Small jobs in forked processes, which a test can look at while they run and then kill."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import time

import torch

from trainwreck.run.recording import read_recording

TIME_LIMIT = 120


class Loop:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05)

    def loss(self):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        inputs = torch.rand(8, 4) + rank / 10
        return (self.model(inputs) - inputs.sum(1, keepdim=True)).square().mean()

    def step(self, scale=1.0):
        (self.loss() * scale).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def train(steps=8):
    loop = Loop()
    for _ in range(steps):
        loop.step()


def join_group(meeting, rank, ranks):
    """With no port, and so with nothing in the environment to tell two jobs apart."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    torch.manual_seed(rank)


def _alone(work):
    gc.freeze()  # the finalizers of earlier tests' garbage may wait for threads that a fork does not have
    faulthandler.register(signal.SIGUSR2, file=2)
    work()


@contextlib.contextmanager
def forked(*works):
    Loop()  # the first optimizer imports much, and the forks need not do it again
    processes = [multiprocessing.get_context("fork").Process(target=_alone, args=(one,)) for one in works]
    for process in processes:
        process.start()
    try:
        yield processes
    except AssertionError:
        for process in filter(multiprocessing.Process.is_alive, processes):
            os.kill(process.pid, signal.SIGUSR2)  # so that the report shows where each one stands
        time.sleep(0.5)
        raise
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def status_of(work):
    with forked(work) as (process,):
        process.join(TIME_LIMIT)
        return process.exitcode


def wait_for(condition):
    deadline = time.monotonic() + TIME_LIMIT
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def run_once(out, condition):
    """The folder's first run, as soon as `condition` holds for it."""
    return wait_for(lambda: next(filter(condition, read_recording(out)[:1]), None))
