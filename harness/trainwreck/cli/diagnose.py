"""`trainwreck diagnose`."""

import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from trainwreck.cli import output
from trainwreck.cli.output import AllJobs, Ignore, Json, RunNumber, Text, print_aside, print_json, print_text
from trainwreck.errors import InputError


def diagnose(
    path: Annotated[
        str | None,
        typer.Argument(
            metavar="[PATH]",
            help="A recording, a log file, a Trainer output folder, a saved model, or - for standard input. "
            "By default, the folder that `watch` records into.",
        ),
    ] = None,
    as_json: Json = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown for a bug report, with versions and settings.")
    ] = False,
    text: Text = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write an offline page with the curves.")
    ] = None,
    ignore: Ignore = None,
    run: RunNumber = None,
    all_jobs: AllJobs = False,
    loss: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column or key of a log that is the training loss.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="NAMES", help="A table's columns in order, as in step,loss,lr.")
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="A table's decimal mark: a point or a comma.")
    ] = None,
    logging_steps: Annotated[
        int | None, typer.Option(metavar="N", help="Steps between records, for a log that has no steps.")
    ] = None,
) -> None:
    """Judge a recording, a log or a saved model.

    Exits with 0 if clean, 1 on a warning or error, 2 on unreadable input, 3 on too little evidence.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start threads that no detector uses

    from trainwreck.analysis.defaults import read_defaults
    from trainwreck.report import api
    from trainwreck.report.diagnosis_text import diagnosis_text
    from trainwreck.report.style import Style
    from trainwreck.run.logs import LogOptions

    if as_json and markdown:
        raise InputError("--json and --markdown both write to standard output. Choose one.")
    defaults = read_defaults().overridden(text=text)
    path = defaults.recording() if path is None else path
    output.refuse_overwriting(html, [Path(path)])
    names = tuple(name.strip() for name in columns.split(",")) if columns else ()
    options = LogOptions(columns=names, loss=loss, decimal=decimal, logging_steps=logging_steps)
    diagnosis = api.diagnose(
        path, ignore=ignore or (), options=options, text=text, run=run, all_jobs=all_jobs
    )
    if html:
        output.write_report(html, diagnosis.to_html())
    if as_json:
        print_json(diagnosis.to_dict())
    elif markdown:
        print_text(diagnosis.to_markdown())
        if defaults.text:
            print_aside(
                "this report may quote training text, code and file names. --no-text leaves them out."
            )
    else:
        print_text(diagnosis_text(diagnosis, Style.of(sys.stdout)))
        output.print_page_path(html, defaults.text)
    gc.freeze()  # Python would spend a fifth of the command's time collecting the libraries as it exits
    raise typer.Exit(diagnosis.exit_status)
