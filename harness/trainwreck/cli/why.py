"""`trainwreck why`."""

import functools
import sys
from pathlib import Path
from typing import Annotated

import typer

from trainwreck.analysis.defaults import DEFAULT_TIMEOUT_SECONDS, LONGEST_TIMEOUT_SECONDS, read_defaults
from trainwreck.analysis.next_step import DEFAULT_STEPS
from trainwreck.cli.check import AllowHost, ProtectBy
from trainwreck.cli.output import Ignore, Json, print_aside, print_json, print_text
from trainwreck.cli.watch import Command, to_run


def why(
    context: typer.Context,
    command: Command,
    steps: Annotated[
        int, typer.Option(min=1, metavar="N", help="Stop each run after this many steps.")
    ] = DEFAULT_STEPS,
    as_json: Json = False,
    timeout: Annotated[
        int,
        typer.Option(
            min=1, max=LONGEST_TIMEOUT_SECONDS, metavar="SECONDS", help="The limit for all runs together."
        ),
    ] = DEFAULT_TIMEOUT_SECONDS,
    ignore: Ignore = None,
    protection: ProtectBy = None,
    allow_host: AllowHost = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show what the script prints.")] = False,
) -> None:
    """Run a script's first steps as they are, then with one change each time, and tell which change helps.

    Exits with 0 if there is no symptom, 1 if there is one, 2 if the script failed before training, 3 on too few steps.
    """
    from trainwreck.report.style import Style
    from trainwreck.sandbox.run import run_trial
    from trainwreck.why.attempts import Attempts
    from trainwreck.why.search import find_out_why
    from trainwreck.why.text import why_text

    chosen = read_defaults().overridden(protection=protection and protection.value)
    ignored = list(chosen.ignored(ignore))
    print_aside(chosen.ignoring)
    words = to_run(context, command)
    trial = functools.partial(run_trial, words, steps, protection=chosen.protection, hosts=allow_host or ())
    attempts = Attempts(trial, timeout, verbose)
    answer = find_out_why(attempts, steps, ignored, [Path(word) for word in words if word.endswith(".py")])
    if as_json:
        print_json(answer.to_dict())
    else:
        print_text(why_text(answer, Style.of(sys.stdout)))
    raise typer.Exit(answer.exit_status)
