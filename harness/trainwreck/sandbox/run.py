"""Runs a command for a few steps, with the user's files protected from it, and returns what was recorded."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

import psutil

from trainwreck.analysis.diagnosis import read_runs
from trainwreck.errors import InputError
from trainwreck.recorder.process.options import Experiment, Options
from trainwreck.recorder.process.stop import FAILED
from trainwreck.run import folder
from trainwreck.run.measurements.probes import OwnCodeProbed
from trainwreck.run.model import Ending, LabelledRun, Run
from trainwreck.sandbox import keeper, places
from trainwreck.sandbox.inside.plan import Plan, Protection
from trainwreck.sandbox.inside.scratch import Scratch
from trainwreck.sandbox.keeper import Order, tell
from trainwreck.sandbox.limits import Cut, Limits
from trainwreck.watching.child import STOP_GRACE_SECONDS

LOOK_EVERY_SECONDS = 0.2
MOST_NAMED = 5
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
OnStep = Callable[[int], None]


@dataclass(frozen=True)
class Trial:
    labelled: list[LabelledRun]
    status: int | None  # the command's, negative for a signal. None where we ended it
    braked: bool  # the recorder told the script to exit
    cut: Cut | None
    protection: Protection
    held: tuple[str, ...] = ()  # what the script would have sent

    @property
    def runs(self) -> list[Run]:
        return [one.run for one in self.labelled]


def run_trial(
    command: Sequence[str],
    steps: int,
    time_limit: float,
    *,
    out: Path | None = None,
    protection: Protection | None = None,
    variables: Mapping[str, str] | None = None,
    output: IO[Any] | int | None = None,
    say: Callable[[str], None] = lambda _: None,
    experiment: Experiment | None = None,
    on_step: OnStep = lambda _: None,
    text: bool = True,
    hosts: Sequence[str] = (),
) -> Trial:
    """Each call starts from the user's files as they are, and leaves them so.

    `out` keeps the recording. `protection` is the best that works, unless it is given. `variables` are added to the
    command's environment, and `output` takes all that it prints in place of standard error. `say` is told where the
    protection is weaker than usual and what was not sent, and `on_step` how many steps have been taken. The command
    may send anything to `hosts`.
    """
    out, say = out and folder.create(out), functools.cache(say)  # a second try has the same gaps
    environment = os.environ | dict(variables or {})

    def attempt(probes: bool | None) -> tuple[Trial, Path]:
        """With its recording, which lasts as long as the keeper."""
        line, process = keepers.enter_context(_keeper(output))
        scratch, mailbox = places.new_scratch(), places.new_mailbox()
        scratch.first_node_mark.touch()
        options = Options(str(scratch.recording), text, probes, max_steps=steps, experiment=experiment)
        for_other_nodes = str(mailbox.recording) if mailbox else None
        plan = Plan(
            options.to_json(), str(scratch.root), for_other_nodes, list(hosts), time_limit, protection
        )
        tell(line, Order(list(command), environment, plan, [scratch, mailbox] if mailbox else [scratch]))
        news = _receive(line, None)
        if "error" in news:
            raise InputError(news["error"])
        _say_gaps(news, say)
        status, cut = _supervise(line, process, scratch, Limits(scratch, time_limit, mailbox), on_step)
        tell(line, "end")
        while "ended" not in _receive(line, None):
            pass
        if mailbox:
            _add_recording(mailbox.recording, scratch.recording)
        return _trial_in(scratch, status, cut, news["protection"]), scratch.recording

    with contextlib.ExitStack() as keepers:
        trial, recording = attempt(probes=True)
        if any(_raised(run) and run.events_of(OwnCodeProbed) for run in trial.runs):
            say(
                "The script failed after a probe ran your model's own code. It is run again without such probes."
            )
            again, its_recording = attempt(probes=None)
            if not any(map(_raised, again.runs)):
                trial, recording = again, its_recording
        if out:
            _add_recording(recording, out)
    if held := trial.held:
        more = f", and {len(held) - MOST_NAMED} more" if held[MOST_NAMED:] else ""
        say(
            f"a trial run only downloads, so it held back {', '.join(held[:MOST_NAMED])}{more}. "
            "If the script needs an answer from there, pass --allow-host HOST, or for a tracker --allow-host all."
        )
    return trial


def _trial_in(scratch: Scratch, status: int | None, cut: Cut | None, protection: Protection) -> Trial:
    runs, braked = read_runs(folder.create(scratch.recording)), scratch.stop_file.exists()
    if status is None:
        runs = [replace(one, run=_as_stopped(one.run)) for one in runs]
    elif status == 0 and braked and scratch.stop_file.read_text() == FAILED:
        status = 1
    held = []
    with contextlib.suppress(OSError):
        held = scratch.held.read_text("utf-8", "replace").splitlines()
    return Trial(runs, status, braked, cut, protection, tuple(dict.fromkeys(held)))


def _say_gaps(news: Mapping[str, Any], say: Callable[[str], None]) -> None:
    gaps = list(news["gaps"])
    if "obstacle" in news:
        gaps.insert(0, f"there is no overlay here, since {news['obstacle']}.")
    if gaps:
        say(" ".join(gap[0].upper() + gap[1:] if number else gap for number, gap in enumerate(gaps)))


def _supervise(
    line: Connection, process: psutil.Process, scratch: Scratch, limits: Limits, on_step: OnStep
) -> tuple[int | None, Cut | None]:
    status = deadline = None
    while True:
        status = _receive(line, LOOK_EVERY_SECONDS).get("status", status)
        processes = process.children(recursive=True)
        if deadline is None and scratch.stop_file.exists():
            deadline = time.monotonic() + STOP_GRACE_SECONDS
        # A command may put its training in the background, and return.
        if status is not None and (status or not any(map(_may_train, processes))):
            return status, None
        if deadline and time.monotonic() > deadline:
            return None, None
        if cut := limits.reached(processes):
            return None, None if deadline else cut
        on_step(limits.last_step)


def _may_train(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE and "python" in Path(process.exe()).name.lower()
    return False


def _add_recording(source: Path, target: Path) -> None:
    try:
        for entry in source.iterdir():
            if not (target / entry.name).exists():
                (shutil.copytree if entry.is_dir() else shutil.copy)(entry, target / entry.name)
    except OSError as error:
        raise InputError(f"cannot record into {target}: {error.strerror or error}") from error


def _raised(run: Run) -> bool:
    return any(rank.ending.how == "exception" and rank.ending.exception != "SystemExit" for rank in run.ranks)


def _as_stopped(run: Run) -> Run:
    """We ended these ranks, so that they have no ending is no fault of theirs."""
    ranks = [
        replace(rank, ending=Ending("stopped")) if rank.ending.how == "unknown" else rank
        for rank in run.ranks
    ]
    return replace(run, ranks=tuple(ranks))


def _receive(line: Connection, timeout: float | None) -> dict[str, Any]:
    with contextlib.suppress(EOFError, OSError):
        return line.recv() if line.poll(timeout) else {}
    raise InputError("the process that ran the script was killed, so nothing was checked")


@contextlib.contextmanager
def _keeper(output: IO[Any] | int | None) -> Iterator[tuple[Connection, psutil.Process]]:
    """However the block is left, all that the keeper started has ended by then. A signal ends the trial."""
    line, theirs = Pipe()
    with theirs:
        os.set_inheritable(theirs.fileno(), True)
        command = [sys.executable, "-P", "-m", keeper.__name__, str(theirs.fileno())]
        process = subprocess.Popen(command, stdout=output or 2, stderr=output, close_fds=False)
    catchable = _ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    ending = [number for number in catchable if signal.getsignal(number) == signal.SIG_DFL]
    for number in ending:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield line, psutil.Process(process.pid)
    finally:
        for number in ending:
            signal.signal(number, signal.SIG_DFL)
        line.close()
        process.wait()
