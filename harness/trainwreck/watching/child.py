"""Starts a command with the recorder attached to each of its Python processes, and waits for it."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from trainwreck.errors import InputError
from trainwreck.recorder.process import signals
from trainwreck.recorder.process.options import BOOT_FOLDER, ENVIRONMENT_VARIABLE, Options
from trainwreck.watching.signals import Relay

STOP_GRACE_SECONDS = 30.0  # for ranks to stop by themselves at the end of a step
_LOOK_EVERY_SECONDS = 1.0


class Child:
    """Until `stack` is closed, a signal is the command's and does not end us."""

    def __init__(self, command: Sequence[str], options: Options, stack: contextlib.ExitStack) -> None:
        try:
            temporary = tempfile.gettempdir()
        except OSError:  # a container may have nothing else that can be written
            temporary = options.out
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainwreck-", dir=temporary))
        pipe = Path(scratch, "signals")
        environment = with_recorder(os.environ, options.to_json())
        environment[signals.ENVIRONMENT_VARIABLE] = f"{os.getpid()}:{pipe}"
        self._relay = Relay(pipe, stack)
        try:
            self.process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise _cannot_run(command, error) from error
        self._relay.command_started()

    def wait(self, stop_file: Path) -> int:
        """Once `stop_file` exists the command has a while to end by itself, and is then killed."""
        deadline = math.inf
        while (status := self.process.poll()) is None:
            if stop_file.exists():
                deadline = min(deadline, time.monotonic() + STOP_GRACE_SECONDS)
            if time.monotonic() > deadline:
                self._kill()
            self._relay.pass_on(self.process, _LOOK_EVERY_SECONDS)
        return status

    def _kill(self) -> None:
        """With all that it started: ranks that wait on one that has stopped never reach the end of their step."""
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            for process in [*root.children(recursive=True), root]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def with_recorder(environment: Mapping[str, str], options: str, *path_entries: str) -> dict[str, str]:
    search_path = filter(None, [str(BOOT_FOLDER), *path_entries, environment.get("PYTHONPATH")])
    return {**environment, "PYTHONPATH": os.pathsep.join(search_path), ENVIRONMENT_VARIABLE: options}


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """The command takes the place of this process."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would too
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise _cannot_run(command, error) from error


def _cannot_run(command: Sequence[str], error: OSError) -> InputError:
    return InputError(f"cannot run {command[0]}: {error.strerror}")
