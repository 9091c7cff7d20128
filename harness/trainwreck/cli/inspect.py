"""`trainwreck inspect`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainwreck.cli.output import AllJobs, Json, print_aside, print_json, print_text

DEFAULT_TOP = 5


def inspect(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]", help="A recording. By default, the folder that `watch` records into."
        ),
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The step. By default, the most suspect one.")
    ] = None,
    run: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="The run, from 0. By default, the latest job's most suspect."),
    ] = None,
    all_jobs: AllJobs = False,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Find the samples in this JSONL, JSON, CSV, Parquet or text file. By default, the script's own.",
        ),
    ] = None,
    top: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="How many samples the terminal shows. JSON holds them all."),
    ] = DEFAULT_TOP,
    full: Annotated[bool, typer.Option("--full", help="Show long samples whole.")] = False,
    as_json: Json = False,
) -> None:
    """Show what the model was fed at a step, largest share of the loss first."""
    from trainwreck.analysis.defaults import read_defaults
    from trainwreck.analysis.inspection import inspect_recording
    from trainwreck.analysis.jobs import earlier_sentence
    from trainwreck.report.inspection_text import inspection_text
    from trainwreck.report.style import Style

    folder = folder or Path(read_defaults().out)
    inspection = inspect_recording(folder, step=step, run=run, all_jobs=all_jobs, data=data)
    if as_json:
        print_json(inspection.to_dict())
    else:
        print_text(inspection_text(inspection, Style.of(sys.stdout), top=top, full=full))
    print_aside(earlier_sentence(inspection.earlier_runs))
