"""`trainwreck watch`: runs a command, and judges what it records as it goes."""

import contextlib
import os
import resource
import secrets
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainwreck.detectors.needs import UNFOLLOWED
from trainwreck.recorder.process import memory_use
from trainwreck.recorder.process.options import Options
from trainwreck.recorder.store.files import ProcessFiles
from trainwreck.report.text import plain
from trainwreck.run import folder, format
from trainwreck.run.records.memory import Exit
from trainwreck.run.records.progress import UNTRAINED_JOB, Begin, BlindSpot, End, RunName
from trainwreck.watching.child import Child, become
from trainwreck.watching.destination import destination
from trainwreck.watching.live import LiveJudge, is_first_rank


def watch_command(
    command: Sequence[str], options: Options, stop_on_error: bool, ignore: list[str], typed: str | None = None
) -> int:
    """The command's status, negative for a signal, or 1 where an error stopped the run."""
    out, watcher = destination(options.out) or become(command, os.environ), secrets.token_hex(6)
    stop_file = folder.stop_file(out, watcher)
    recording = replace(
        options, out=str(out), watcher=watcher, stop_file=str(stop_file) if stop_on_error else None
    )
    judge = LiveJudge(recording, ignore, typed=typed)
    kills_before = memory_use.out_of_memory_kills()
    began, had_runs = time.time(), bool(folder.event_files(out))
    with contextlib.ExitStack() as stack:
        child = Child(command, recording, stack)
        judge.start()
        status = child.wait(stop_file)  # a script's own `trainwreck.watch` may ask for a stop too
        if status:
            _note_exit(recording, child.process.pid, status, memory_use.out_of_memory_kills() - kills_before)
        judge.finish()
        if had_runs and not judge.saw_training and is_first_rank():
            _note_no_training(recording, began, status)
        if judge.speaks:
            _say_where(options.out, judge.saw_training)
        stopped = (stop_on_error and judge.found_error) or stop_file.exists()
        with contextlib.suppress(OSError):
            stop_file.unlink()
    return 1 if stopped else status


def _note_no_training(options: Options, began: float, status: int) -> None:
    """So that an earlier run's verdict is not taken for this command's."""
    files = ProcessFiles(options, 0)
    why = f"the script ended with status {status} before any training was seen"
    for record in (
        Begin(rank=0, world_size=1, job=UNTRAINED_JOB, time=began),
        RunName(name="the last attempt"),
        BlindSpot(part=UNFOLLOWED, why=why, remedy="Let it reach its first step."),
        End(how="stopped", exception=None),
    ):
        files.event(format.to_record(record, 0))


def _note_exit(options: Options, pid: int, status: int, out_of_memory_kills: int) -> None:
    """A process cannot write down the signal that kills it, nor the status of a `raise SystemExit`."""
    with contextlib.suppress(OSError):  # the folder is gone or full, which the recorder has said
        for path, writer in folder.writers(Path(options.out)).items():
            is_command = writer.pid == pid
            if writer.watcher != options.watcher or folder.is_being_written(path):
                continue
            note = Exit(
                status=status if is_command else None,
                peak_bytes=memory_use.peak_bytes(resource.RUSAGE_CHILDREN) if is_command else None,
                out_of_memory_kills=out_of_memory_kills,
            )
            with path.open("r+b") as file:
                file.seek(-1, os.SEEK_END)
                if file.read() == b"\n":  # a torn last line must stay the last
                    file.write(format.to_line(format.to_record(note, 0)))


def _say_where(out: str, saw_training: bool) -> None:
    news = "saw no training, so there is no verdict."
    if saw_training:
        news = f"recorded. Next: trainwreck diagnose {plain(shlex.quote(out))}"
    with contextlib.suppress(OSError):  # the terminal has hung up
        print(f"trainwreck: {news}", file=sys.stderr)
