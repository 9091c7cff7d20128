"""The fork server: a process in a session of its own that imports the libraries once, and forks all that trains.

It runs no tensor operation and never touches CUDA, so each child starts as a fresh process would.
What it runs are generators. They yield None while they wait for a child, and a string to tell of their progress.
"""

import os
import pkgutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from trainwreck.bench.processes import POLL_SECONDS, alone, end_all
from trainwreck.errors import InputError

Tell = Callable[[str], None]
Steps = Iterator[str | None]


class Turn(NamedTuple):
    slots: int
    steps: Steps


def serve(
    work: str,
    arguments: Sequence[object],
    settings: Mapping[str, str],
    log: Path,
    tell: Tell,
    hidden: Sequence[str] = (),
) -> Any:
    """Runs the generator `work`, named as `module:name`, and returns the answer that it yields last.

    `settings` are added to the server's environment, and it cannot import the packages that are `hidden`.
    """
    ours, theirs = Pipe()
    with theirs, log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *hidden],
            env={**alone(), **settings},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        ours.send((work, arguments))
        while isinstance(answer := ours.recv(), str):
            tell(answer)
    except (EOFError, ConnectionError):
        raise InputError(
            f"the process that starts the runs died; see {log}, then go on with --resume"
        ) from None
    finally:
        # A second Ctrl-C waits until the first has cleaned up.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        end_all(server.pid)
        server.wait()
        ours.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    if isinstance(answer, InputError):
        raise answer
    return answer


def in_turn(waiting: list[Turn], slots: int) -> Steps:
    """Keeps the slots full until nothing is `waiting`, to which a turn may add."""
    running: list[Turn] = []
    while waiting or running:
        while waiting:
            # Wide turns go last, so that slots stand empty for them only once.
            turn = min(waiting, key=lambda one: one.slots)
            if running and sum(other.slots for other in running) + turn.slots > slots:
                break
            waiting.remove(turn)
            running.append(turn)
        busy = list(running)
        for turn in busy:
            for line in turn.steps:
                yield line
                if line is None:
                    break
            else:
                running.remove(turn)
        if running == busy:
            time.sleep(POLL_SECONDS)


def progress(done: int, total: int, text: str) -> str:
    return f"[{done:>{len(str(total))}}/{total}] {text}"


def _answer(command: Connection) -> None:
    os.register_at_fork(after_in_child=command.close)
    work, arguments = command.recv()
    try:
        for message in pkgutil.resolve_name(work)(*arguments):
            if command.poll():  # it sends nothing more, so it is gone
                return
            if message is not None:
                command.send(message)
    except InputError as error:
        command.send(error)


if __name__ == "__main__":
    try:
        sys.modules.update(dict.fromkeys(sys.argv[2:]))  # type: ignore[arg-type]
        _answer(Connection(int(sys.argv[1])))
    except Exception:
        traceback.print_exc()
    finally:
        end_all(os.getpid())
