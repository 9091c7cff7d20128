"""Passes a signal on to the command, unless its sender has reached the command too.

A terminal signals the whole process group and Slurm every process, where `kill` reaches only us. Nothing in a
signal says which it was, so two others report what they receive: the command, if it is Python, and a witness,
an idle process beside it that only a signal to many processes would reach.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

PASSED_ON = [
    signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU", "URG", "TSTP", "CONT")
]
SAME_SIGNAL_SECONDS = 0.5  # how far apart a sender may reach us and the command

# It starts with the signals blocked, so that none is lost, and ends when we do.
_WITNESS = """
import os, signal
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
numbers = signal.pthread_sigmask(signal.SIG_BLOCK, [])
for number in numbers:
    signal.signal(number, lambda *_: None)
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
os.read(0, 1)
"""


class _Arrival(NamedTuple):
    number: int
    time: float

    @property
    def seconds_left(self) -> float:
        """In which the same signal may yet reach another process."""
        return max(self.time + SAME_SIGNAL_SECONDS - time.monotonic(), 0)


class _Arrivals:
    """The signals that one process has received. It writes their numbers to a pipe."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.unclaimed: deque[_Arrival] = deque(maxlen=1024)
        self.is_open = True

    def fileno(self) -> int:
        return self.descriptor

    def read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            numbers = os.read(self.descriptor, 4096)
            self.is_open = bool(numbers)
            self.unclaimed += [_Arrival(n, time.monotonic()) for n in numbers if n in PASSED_ON]

    def claim(self, ours: _Arrival) -> bool:
        """Each arrival accounts for one of ours, so that a signal that is sent twice arrives twice."""
        for theirs in self.unclaimed:
            if theirs.number == ours.number and abs(theirs.time - ours.time) <= SAME_SIGNAL_SECONDS:
                self.unclaimed.remove(theirs)
                return True
        return False


class Relay:
    """Make it before the command starts, which reports to `pipe`. It lasts until `stack` is closed."""

    def __init__(self, pipe: Path, stack: contextlib.ExitStack) -> None:
        self._echoes: list[_Arrival] = []  # what we sent, which the command will report like any other
        os.mkfifo(pipe)
        theirs, ours, wakeup = os.open(pipe, os.O_RDWR), *os.pipe()
        for descriptor in (theirs, ours, wakeup):
            stack.callback(os.close, descriptor)
        os.set_blocking(wakeup, False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup))
        witness = stack.enter_context(_start_witness())
        stack.callback(witness.kill)
        assert witness.stdout is not None
        self._command, self._ours, self._witness = map(_Arrivals, (theirs, ours, witness.stdout.fileno()))
        for number in (*PASSED_ON, signal.SIGCHLD):
            stack.callback(signal.signal, number, signal.getsignal(number) or signal.SIG_DFL)
            # The command inherits what `nohup` made us ignore, but only if we have not yet caught it.
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _only_wake)
        stack.callback(self._linger)

    def _linger(self) -> None:
        """Where a signal has just ended the command, our own copy may be on its way, and must not end us."""
        self._command.read()
        if self._command.unclaimed:
            time.sleep(self._command.unclaimed[-1].seconds_left)

    def command_started(self) -> None:
        for number in PASSED_ON:
            signal.signal(number, _only_wake)

    def pass_on(self, command: subprocess.Popen[bytes], timeout: float) -> None:
        """Wait for a signal or for the command's end, and settle the signals that are due, in their order."""
        waiting = self._ours.unclaimed
        if waiting:
            timeout = min(timeout, waiting[0].seconds_left)
        sources = [source for source in (self._ours, self._command, self._witness) if source.is_open]
        for source in select.select(sources, [], [], timeout)[0]:
            source.read()
        self._echoes = [echo for echo in self._echoes if not self._command.claim(echo)][-1024:]
        while waiting and self._settle(waiting[0], command):
            stop = waiting.popleft().number == signal.SIGTSTP
            if stop and not any(arrival.number == signal.SIGCONT for arrival in waiting):
                _suspend()

    def _settle(self, arrival: _Arrival, command: subprocess.Popen[bytes]) -> bool:
        # We stop and go on with the command at once, or the shell's prompt would lag.
        is_job_control = arrival.number in (signal.SIGTSTP, signal.SIGCONT)
        is_due = not arrival.seconds_left
        if not (is_due or is_job_control):
            return False
        witnessed = self._witness.claim(arrival) and _is_in_our_group(command)
        if self._command.claim(arrival) or witnessed:
            return True
        if is_due:
            command.send_signal(arrival.number)
            self._echoes.append(_Arrival(arrival.number, time.monotonic()))
        return is_due


def _only_wake(*_: object) -> None:
    """Python writes to the wakeup descriptor only for a signal that has a handler."""


def _start_witness() -> subprocess.Popen[bytes]:
    # Outside any virtual environment, whose path may hold our name: `pkill -f trainwreck` must not reach it.
    python = Path(sys.executable).resolve()
    mask = signal.pthread_sigmask(signal.SIG_SETMASK, PASSED_ON)
    try:
        return subprocess.Popen(
            [python, "-I", "-S", "-c", _WITNESS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _is_in_our_group(command: subprocess.Popen[bytes]) -> bool:
    try:
        return os.getpgid(command.pid) == os.getpgrp()
    except OSError:
        return False


def _suspend() -> None:
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, _only_wake)
