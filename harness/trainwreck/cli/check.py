"""`trainwreck check`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trainwreck.cli.output import print_json, print_text
from trainwreck.cli.watch import Command, to_run
from trainwreck.errors import InputError

DEFAULT_STEPS = 10
DEFAULT_TIMEOUT_SECONDS = 3600
LONGEST_TIMEOUT_SECONDS = 10**7


class Protection(StrEnum):
    OVERLAY = "overlay"
    REDIRECT = "redirect"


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
    timeout: Annotated[
        int,
        typer.Option(
            min=1,
            max=LONGEST_TIMEOUT_SECONDS,
            metavar="SECONDS",
            help="Stop after this long, with downloads.",
        ),
    ] = DEFAULT_TIMEOUT_SECONDS,
    protection: Annotated[
        Protection | None,
        typer.Option(help="How to keep your files as they are. By default, the best that works."),
    ] = None,
) -> None:
    """Run a script for its first few steps, throw away what it writes, and judge those steps.

    Exits with 0 if clean, 1 on a warning or error, 2 if the script failed before training, 3 on too few steps.
    """
    from trainwreck.detectors import known_detectors
    from trainwreck.report.diagnosis_text import diagnosis_text
    from trainwreck.report.style import Style
    from trainwreck.report.text import plain
    from trainwreck.watching.trial.run import run_trial
    from trainwreck.watching.trial.verdict import judge_trial

    ignored = known_detectors(ignore or ())
    trial = run_trial(
        to_run(context, command),
        steps,
        timeout,
        out=Path(out) if out else None,
        protection=protection.value if protection else None,
        say=lambda gap: print(f"trainwreck: {plain(gap)}", file=sys.stderr, flush=True),
    )
    outcome = judge_trial(trial, steps, ignored)
    diagnosis = outcome.diagnosis
    if as_json:
        print_json(diagnosis.to_dict())
    if outcome.early_failure:
        raise InputError(outcome.early_failure)
    if not as_json:
        style = Style.of(sys.stdout)
        print_text(diagnosis_text(diagnosis, style))
        if outcome.shortfall:
            print_text(style.fill(plain(outcome.shortfall)))
        if diagnosis.verdict == "findings" and out is None:
            print_text("To keep these steps for `trainwreck inspect DIR`, check again with --out DIR.")
    raise typer.Exit(diagnosis.exit_status)
