"""`trainwreck check`."""

import sys
import tempfile
from typing import Annotated

import typer

from trainwreck.cli.output import print_json, print_text
from trainwreck.cli.watch import Command, WatchCommand, to_run
from trainwreck.errors import InputError

DEFAULT_STEPS = 10


class CheckCommand(WatchCommand):
    pass


def check(
    context: typer.Context,
    command: Command,
    steps: Annotated[
        int, typer.Option(min=1, metavar="N", help="Stop after this many steps.")
    ] = DEFAULT_STEPS,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")] = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Keep the recording, for `inspect`.")] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="DETECTOR", help="Leave a detector out. Can be repeated.")
    ] = None,
) -> None:
    """Run a script for its first few steps, stop it before it saves, and judge those steps.

    Exits with 0 if clean, 1 on a warning or error, 2 if the script failed before training, 3 if it never trained.
    """
    from trainwreck.analysis.diagnosis import diagnose_runs
    from trainwreck.detectors import known_detectors
    from trainwreck.recorder.options import Options
    from trainwreck.report.diagnosis_text import diagnosis_text
    from trainwreck.report.style import Style
    from trainwreck.run.model import LabelledRun
    from trainwreck.watching.command import check_command

    ignored = known_detectors(ignore or ())
    with tempfile.TemporaryDirectory(prefix="trainwreck-") as scratch:
        status, runs = check_command(to_run(context, command), Options(out or scratch, max_steps=steps))
        diagnosis = diagnose_runs(
            [LabelledRun(f"run {n}", run) for n, run in enumerate(runs)], ignore=ignored
        )
    if status and diagnosis.verdict != "findings" and not any(run.last_step for run in runs):
        how = f"with status {status}" if status > 0 else f"by signal {-status}"
        raise InputError(f"the script ended {how} before its first step, so nothing was checked")
    if as_json:
        print_json(diagnosis.to_dict())
    else:
        print_text(diagnosis_text(diagnosis, Style.of(sys.stdout)))
        if diagnosis.verdict == "findings" and out is None:
            print_text("To keep these steps for `trainwreck inspect DIR`, check again with --out DIR.")
    raise typer.Exit(diagnosis.exit_status)
