"""Runs a command with the recorder attached to every Python process that it starts."""

import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainwreck.recorder.options import Options
from trainwreck.report.text import plain
from trainwreck.run import folder
from trainwreck.run.model import Run
from trainwreck.run.recording.reader import RecordingReader
from trainwreck.watching.child import started
from trainwreck.watching.live import SHARE_BESIDE_THE_RUN, LiveJudge


def watch_command(command: Sequence[str], options: Options, stop_on_error: bool, ignore: list[str]) -> int:
    """The command's status, negative for a signal, or 1 where an error stopped the run."""
    out = folder.create(Path(options.out))
    with tempfile.TemporaryDirectory(prefix="trainwreck-") as scratch:
        stop_file = Path(scratch) / "stop" if stop_on_error else None
        judge = LiveJudge(out, stop_file, ignore, SHARE_BESIDE_THE_RUN)
        speaks = os.environ.get("LOCAL_RANK", "0") == "0"  # torchrun may have started one of us for each rank
        recording = replace(options, out=str(out), stop_file=str(stop_file) if stop_file else None)
        with started(command, recording) as child:
            if speaks:
                judge.start()
            status = child.wait(stop_file)
            if speaks:
                judge.finish()
                _say_where(options.out, judge.saw_training)
    return 1 if stop_on_error and judge.found_error else status


def check_command(command: Sequence[str], options: Options) -> tuple[int, list[Run]]:
    """Run until `options.max_steps`. Return the command's status, and the runs that it added to the folder."""
    out = folder.create(Path(options.out))
    reader = RecordingReader(out, skip=set(folder.event_files(out)))
    with tempfile.TemporaryDirectory(prefix="trainwreck-") as scratch:
        stop_file = Path(scratch) / "stop"
        recording = replace(options, out=str(out), stop_file=str(stop_file))
        with started(command, recording, stdout=sys.stderr) as child:
            status = child.wait(stop_file)
    return status, reader.read()


def _say_where(out: str, saw_training: bool) -> None:
    name = plain(shlex.quote(out))
    news = (
        f"recorded. Next: trainwreck diagnose {name}"
        if saw_training
        else "saw no training, so there is no verdict."
    )
    print(f"trainwreck: {news}", file=sys.stderr)
