"""`trainwreck check`."""

import re
import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trainwreck.analysis.defaults import (
    DEFAULT_STEPS,
    DEFAULT_TIMEOUT_SECONDS,
    LONGEST_TIMEOUT_SECONDS,
    read_defaults,
)
from trainwreck.cli.output import Ignore, Json, print_aside, print_json, print_text
from trainwreck.cli.watch import Command, as_typed, to_run
from trainwreck.errors import InputError


class Protection(StrEnum):
    OVERLAY = "overlay"
    REDIRECT = "redirect"


ProtectBy = Annotated[
    Protection | None,
    typer.Option(help="How to keep your files as they are. By default, the best that works."),
]
AllowHost = Annotated[
    list[str] | None,
    typer.Option(
        metavar="HOST[:PORT]",
        help="Let the script send to a host, and not only download. Can be repeated. `all` turns trackers on too.",
        callback=lambda hosts: list(map(_host, hosts or ())),
    ),
]


def _host(text: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?", text):
        raise typer.BadParameter(
            f"{text!r} is not a host. Write it as localhost:8000, example.org or [::1]:8000"
        )
    return text


def check(
    context: typer.Context,
    command: Command,
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Stop after this many steps.", show_default=str(DEFAULT_STEPS)),
    ] = None,
    as_json: Json = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Keep the recording, for `inspect`.")] = None,
    ignore: Ignore = None,
    timeout: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=LONGEST_TIMEOUT_SECONDS,
            metavar="SECONDS",
            help="Stop after this long, with downloads.",
            show_default=str(DEFAULT_TIMEOUT_SECONDS),
        ),
    ] = None,
    text: Annotated[
        bool | None,
        typer.Option(
            help="Record the text of batches, or only row numbers and figures.", show_default="text"
        ),
    ] = None,
    protection: ProtectBy = None,
    allow_host: AllowHost = None,
) -> None:
    """Run a script for its first few steps, throw away what it writes, and judge those steps.

    Exits with 0 if clean, 1 on a warning or error, 2 if the script failed before training, 3 on too few steps.
    """
    from trainwreck.report.diagnosis_text import diagnosis_text
    from trainwreck.report.style import Style
    from trainwreck.report.text import plain
    from trainwreck.sandbox.run import run_trial
    from trainwreck.sandbox.verdict import judge_trial, rows_left_out

    chosen = read_defaults().overridden(
        steps=steps, timeout=timeout, text=text, protection=protection and protection.value
    )
    ignored = chosen.ignored(ignore)
    trial = run_trial(
        words := to_run(context, command),
        chosen.steps,
        chosen.timeout,
        out=Path(out) if out else None,
        protection=chosen.protection,
        text=chosen.text,
        hosts=allow_host or (),
        say=lambda gap: print_aside(plain(gap)),
    )
    outcome = judge_trial(trial, chosen.steps, ignored)
    diagnosis = replace(outcome.diagnosis, command=as_typed(command, words) if chosen.text else None)
    if as_json:
        print_json(diagnosis.to_dict())
    if outcome.early_failure:
        raise InputError(outcome.early_failure)
    if not as_json:
        style = Style.of(sys.stdout)
        if sampled := rows_left_out(trial):
            print_text(style.fill(sampled) + "\n")
        print_text(diagnosis_text(diagnosis, style))
        if outcome.shortfall:
            print_text(style.fill(plain(outcome.shortfall)))
        if diagnosis.verdict == "findings" and out is None:
            print_text("To keep these steps for `trainwreck inspect DIR`, check again with --out DIR.")
    raise typer.Exit(diagnosis.exit_status)
