"""Writes a command's answer to standard output, and declares the options that several commands have."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from trainwreck.errors import InputError
from trainwreck.report.text import encodable

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
Text = Annotated[
    bool | None, typer.Option(help="With --no-text it is safe to post: no training text, code or paths.")
]
Ignore = Annotated[
    list[str] | None, typer.Option(metavar="DETECTOR", help="Leave a detector out. Can be repeated.")
]
RunNumber = Annotated[
    int | None, typer.Option("--run", min=0, metavar="N", help="Only this run, counted from 0 in its folder.")
]
AllJobs = Annotated[
    bool, typer.Option("--all", help="The runs of earlier jobs too, and not only the latest job's.")
]


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_aside(news: str | None) -> None:
    """On standard error, so that it is not saved or pasted with the answer."""
    if news:
        print(f"trainwreck: {news}", file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    print(encodable(text, sys.stdout.encoding))


def refuse_overwriting(page: Path | None, inputs: Iterable[Path]) -> None:
    for path in inputs:
        if page and page.resolve() == path.resolve():
            raise InputError(f"--html would write over {path}. Name another file.")


def print_page_path(page: Path | None, text: bool) -> None:
    if page:
        print_text(f"Page: {page}" if text else "The page was written, also without text.")


def write_report(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}.") from error
