"""`trainwreck watch`."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from trainwreck.analysis.defaults import read_defaults
from trainwreck.analysis.next_step import repeatable
from trainwreck.cli.output import print_aside
from trainwreck.errors import InputError
from trainwreck.run.folder import DEFAULT_FOLDER, DEFAULT_KEEP_MB

# All that follows the script's name is the script's own, even a flag that we have too.
PASS_THROUGH = {"allow_interspersed_args": False}
Command = Annotated[
    list[str],
    typer.Argument(metavar="SCRIPT [ARG...] | -- COMMAND...", help="What to run, with its own arguments."),
]


class WatchCommand(TyperCommand):
    """Remembers a `--`, which the parser drops."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        return super().parse_args(ctx, args)


def watch(
    context: typer.Context,
    command: Command,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Record into this folder, or add to it.", show_default=DEFAULT_FOLDER
        ),
    ] = None,
    text: Annotated[
        bool | None,
        typer.Option(help="Keep the text of batches, or only row numbers and figures.", show_default="text"),
    ] = None,
    probes: Annotated[
        bool | None,
        typer.Option(
            help="Run some batches again through any model, even your own code, or through none.",
            show_default="only through the libraries' stock modules",
        ),
    ] = None,
    keep_mb: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="MB",
            help="The cap on kept batches, for each process.",
            show_default=f"{DEFAULT_KEEP_MB:g}",
        ),
    ] = None,
    stop_on_error: Annotated[
        bool | None,
        typer.Option(help="End the run on all ranks at the first error, with status 1."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="DETECTOR", help="Neither print nor stop for a detector. Can be repeated."),
    ] = None,
) -> None:
    """Run a script, or any command, unchanged. Record its training and print findings as they are known.

    Exits as the script does.
    """
    from trainwreck.recorder.process.options import Options
    from trainwreck.watching.command import watch_command
    from trainwreck.watching.live import is_first_rank

    chosen = read_defaults().overridden(
        out=out, text=text, probes=probes, keep_mb=keep_mb, stop_on_error=stop_on_error
    )
    words, ignored = to_run(context, command), list(chosen.ignored(ignore))
    if is_first_rank():
        print_aside(chosen.ignoring)
    options = Options(chosen.out, chosen.text, chosen.probes, chosen.keep_mb)
    typed = as_typed(command, words) if chosen.text else None
    status = watch_command(words, options, chosen.stop_on_error, ignored, typed)
    if status < 0:
        # A shell or a scheduler tells a killed job from one that failed.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise typer.Exit(status)


def as_typed(command: list[str], words: list[str]) -> str:
    return repeatable(["--", *words] if words == command else command)


def to_run(context: typer.Context, command: list[str]) -> list[str]:
    after_dashes = context.meta["arguments"][: -len(command)][-1:] == ["--"]
    first = command[0]
    if after_dashes and not (first.endswith(".py") and not shutil.which(first)):
        return command
    if Path(first).suffix in (".sh", ".ipynb") or (not Path(first).exists() and shutil.which(first)):
        raise InputError(
            f"{first} is not a Python script. For a command, use: {context.command_path} -- COMMAND..."
        )
    if not Path(first).exists():
        raise InputError(f"there is no script {first}")
    return [sys.executable, *command]
