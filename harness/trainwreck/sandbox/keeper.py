"""The process between a trial and its command. It starts the command under protection, and adopts its orphans.

When the trial closes the line to it, or is killed, it ends all that the command started and discards the scratch
folders. It is run as a module, and talks over the connection whose descriptor it is given.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, NoReturn

import psutil

from trainwreck.errors import InputError
from trainwreck.sandbox import seccomp
from trainwreck.sandbox.connections import Connections
from trainwreck.sandbox.inside.carrier import carrying
from trainwreck.sandbox.inside.plan import Plan, Protection
from trainwreck.sandbox.inside.scratch import Scratch
from trainwreck.sandbox.protection import protect, wake_gpu_driver
from trainwreck.sandbox.writes import Writes
from trainwreck.watching.child import become, with_recorder

SECONDS_TO_TERMINATE = 5.0  # in which a launcher such as srun can end its processes on other nodes
_BEST_FIRST: list[Protection] = ["overlay", "redirect"]
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_OUTLIVED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Order:
    command: list[str]
    environment: dict[str, str]
    plan: Plan
    folders: list[Scratch]  # to discard


def main(line: Connection) -> None:
    os.set_inheritable(line.fileno(), False)
    order: Order = line.recv()
    for number in _OUTLIVED:
        signal.signal(number, lambda *_: None)  # unlike ignoring, this does not pass to the command
    with contextlib.ExitStack() as services:
        for folder in order.folders:
            services.callback(folder.discard)
        try:
            for folder in order.folders:
                folder.claim()
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            child, news = _start(order, services)
            with contextlib.suppress(OSError):
                os.setpgid(0, 0)  # the command stays with the terminal, and a kill of that group spares us
            services.enter_context(carrying(order.plan.scratch))
            tell(line, news)
            while child is not None and not line.poll(0.05):
                if (status := _reap().get(child)) is not None:
                    tell(line, {"status": status})
        finally:
            _end_descendants()
        tell(line, {"ended": True})
        while True:
            line.recv()  # the trial reads the recording, then closes the line


def tell(line: Connection, news: object) -> None:
    with contextlib.suppress(OSError):  # the next read tells that nobody is there
        line.send(news)


def _start(order: Order, services: contextlib.ExitStack) -> tuple[int | None, dict[str, Any]]:
    news: dict[str, Any] = {}
    connections, writes = Connections(order.plan), Writes(order.plan)  # they note what was there before
    services.callback(writes.tidy_up)

    def error_for(call: seccomp.Call) -> int:
        return (connections if call.name == "connect" else writes).error_for(call)

    wake_gpu_driver()
    for protection in [order.plan.protection] if order.plan.protection else _BEST_FIRST:
        ours, theirs = Pipe()
        if not (child := os.fork()):
            _become_command(order, protection, theirs)
        theirs.close()
        with ours, contextlib.suppress(EOFError):  # which comes as the command starts
            while True:
                news |= ours.recv()
                if news.pop("has_listener", False):
                    seccomp.answer(recv_handle(ours), error_for)
        if "protection" in news:
            return child, news
        os.waitpid(child, 0)
    return None, news | {"error": f"cannot protect your files: {news.get('obstacle')}"}


def _become_command(order: Order, protection: Protection, line: Connection) -> NoReturn:
    try:
        plan = order.plan
        gaps, listener = protect(protection, plan, _named_paths(order))
        line.send({"protection": protection, "gaps": gaps, "has_listener": listener is not None})
        if listener is not None:
            send_handle(line, listener, os.getppid())
        environment = with_recorder(order.environment, plan.options, plan.to_path_entry())
        if protection == "redirect":
            environment |= plan.scratch.variables_for_programs
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        become(order.command, environment)
    except BaseException as error:
        tell(line, {"error" if isinstance(error, InputError) else "obstacle": str(error)})
    finally:
        os._exit(1)


def _named_paths(order: Order) -> list[Path]:
    """Whatever in the command's arguments and variables could be a path."""
    words = [*order.command, *(value for value in order.environment.values() if value.startswith("/"))]
    parts = [part for word in words for part in word.rpartition("=")[2].split(os.pathsep) if part]
    return [Path(os.path.realpath(part)) for part in parts]


def _reap() -> dict[int, int]:
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    return ended


def _end_descendants() -> None:
    asked: set[psutil.Process] = set()
    started = time.monotonic()
    while processes := psutil.Process().children(recursive=True):
        waited = time.monotonic() - started
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if waited > SECONDS_TO_TERMINATE:
                    process.kill()
                elif process not in asked:
                    process.terminate()
        asked.update(processes)
        if waited > 6 * SECONDS_TO_TERMINATE:
            return  # stuck in a driver, from which it can do no more
        time.sleep(0.02)
        _reap()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the trial has closed the line
        main(Connection(int(sys.argv[1])))
