"""`trainwreck show` and `trainwreck skill`."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from trainwreck.cli.output import AllJobs, Json, RunNumber, Text, print_aside, print_json, print_text
from trainwreck.errors import InputError

DEFAULT_ROWS, DEFAULT_JSON_ROWS, MOST_ROWS = 50, 1000, 1_000_000
MOST_BYTES = 2**26


def show(
    path: Annotated[
        str | None,
        typer.Argument(
            metavar="[PATH]",
            help="A recording, a log or a saved model. By default, the folder that `watch` records into.",
        ),
    ] = None,
    view: Annotated[
        str | None,
        typer.Argument(
            metavar="[VIEW]",
            help="data, stages, targets, samples, layers, calls, probes, settings, curves, findings or runs. "
            "By default, a summary.",
        ),
    ] = None,
    sql: Annotated[
        str | None,
        typer.Option(metavar="QUERY", help="A SELECT, in SQLite's dialect. A faulty one lists the tables."),
    ] = None,
    run: RunNumber = None,
    all_jobs: AllJobs = False,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MOST_ROWS,
            metavar="N",
            help=f"The most rows to print: by default {DEFAULT_ROWS}, and {DEFAULT_JSON_ROWS:,} in JSON.",
        ),
    ] = None,
    as_json: Json = False,
    text: Text = None,
) -> None:
    """Summarise a run, or ask it a question."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from trainwreck.analysis.defaults import read_defaults
    from trainwreck.analysis.jobs import earlier_sentence
    from trainwreck.analysis.strict_json import strict
    from trainwreck.report.show.summary import summarise, summary_text
    from trainwreck.report.show.tables import load
    from trainwreck.report.show.views import VIEWS, answer_text
    from trainwreck.run.folder import MARKER

    if view is None and path in VIEWS and not Path(path, MARKER).exists():
        path, view = None, path
    if view is not None and view not in VIEWS:
        raise InputError(f"there is no view {view!r}. The views are {', '.join(VIEWS)}.")
    if view and sql is not None:
        raise InputError("give a view or --sql, and not both.")
    tables = load(path or read_defaults().recording(), run=run, all_jobs=all_jobs, text=text)
    query = VIEWS[view] if view else sql
    if query is None:
        summary = summarise(tables.database.runs, tables.database.diagnosis())
        if as_json:
            print_json({heading.lower(): lines for heading, lines in summary.items()})
        else:
            print_text(f"{summary_text(summary)}\n\nViews: {', '.join(VIEWS)}. Or ask with --sql.")
    else:
        limit = limit or (DEFAULT_JSON_ROWS if as_json else DEFAULT_ROWS)
        answer = tables.database.query(query, limit=limit, most_bytes=MOST_BYTES)
        if as_json:
            print_json(strict(answer.dicts()))
        else:
            print_text(answer_text(answer))
        if answer.is_cut:
            print_aside(f"these are the first {len(answer.rows):,} rows. Narrow the query, or raise --limit.")
    print_aside(earlier_sentence(tables.earlier_runs))


def skill(
    install: Annotated[
        bool, typer.Option("--install", help="Write it to .agents/skills/trainwreck, where agents look.")
    ] = False,
) -> None:
    """Print the SKILL.md that teaches a coding agent to debug a run with trainwreck."""
    page = (files("trainwreck") / "skills" / "trainwreck" / "SKILL.md").read_text(encoding="utf-8")
    if not install:
        print_text(page)
        return
    target = Path(".agents", "skills", "trainwreck", "SKILL.md")
    try:
        if target.exists() and target.read_bytes() != page.encode():
            raise InputError(f"{target} holds another version. Remove it first.")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(page.encode())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}.") from error
    print_text(f"Wrote {target}")
