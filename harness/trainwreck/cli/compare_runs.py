"""`trainwreck compare` on two recordings or logs."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from trainwreck.cli.output import print_json, print_page_path, print_text, refuse_overwriting, write_report
from trainwreck.errors import InputError

if TYPE_CHECKING:
    from trainwreck.run.model import LabelledRun


def compare_two_runs(
    paths: list[Path],
    numbers: list[int | None],
    all_jobs: bool,
    as_json: bool,
    html: Path | None,
    markdown: Path | None,
    loss: str | None,
    text: bool | None,
) -> None:
    from trainwreck.analysis.defaults import read_defaults
    from trainwreck.compare.comparison import compare_runs
    from trainwreck.compare.text import comparison_text
    from trainwreck.report.markdown import WIDTH, fenced
    from trainwreck.report.style import Style
    from trainwreck.run.redaction import HIDDEN

    html = html and html.expanduser()
    refuse_overwriting(html, paths)
    olds, old_first = _runs(paths[0], numbers[0], all_jobs, loss)
    news, new_first = _runs(paths[1], numbers[1], all_jobs, loss)
    text = read_defaults().overridden(text=text).text
    old, new = [one.run for one in olds], [one.run for one in news]
    printed = {one.run: one.alarms for one in (*olds, *news)}
    comparison, pair = compare_runs(old, new, text, (old_first, new_first), printed)
    if html:
        from trainwreck.compare.page import comparison_page

        runs = [(old[pair.old], pair.old_shift), (new[pair.new], pair.new_shift)]
        write_report(html, comparison_page(comparison, runs, _names(paths) if text else [HIDDEN] * 2))
    # In a code block, what comes from the user's files can neither link nor mention anyone.
    block = fenced(comparison_text(comparison, Style(width=WIDTH)))
    is_printed = markdown and put_markdown(f"### trainwreck comparison\n\n{block}\n", markdown)
    if as_json:
        print_json(comparison.to_dict())
    elif not is_printed:
        print_text(comparison_text(comparison, Style.of(sys.stdout)))
        print_page_path(html, text)
    raise typer.Exit(comparison.exit_status)


def put_markdown(text: str, path: Path) -> bool:
    """Whether it went to standard output, which then holds nothing else."""
    if str(path) == "-":
        print_text(text)
        return True
    write_report(path, text)
    return False


def _runs(
    path: Path, number: int | None, all_jobs: bool, loss: str | None
) -> tuple[list["LabelledRun"], int]:
    """The runs to compare, and how many earlier ones are left out unasked."""
    from trainwreck.analysis.diagnosis import numbered, read_runs
    from trainwreck.analysis.jobs import choose_runs
    from trainwreck.compare.pairing import resumed_from
    from trainwreck.run.logs import LogOptions

    labelled = read_runs(str(path), LogOptions(loss=loss))
    runs = [one.run for one in labelled]
    if number is not None and number >= len(runs):
        raise InputError(f"{path} has no run {number}: it holds {len(runs)}, counted from 0")
    if number is not None or not runs:
        return labelled if number is None else [labelled[number]], 0
    chosen, _ = choose_runs(labelled, None, all_jobs)
    first = resumed_from(runs, min(numbered(chosen)))
    return labelled[first:], first


def _names(paths: list[Path]) -> list[str]:
    """The part of each path that tells it from the other. A page that is shared should not show the rest."""
    parts = [path.resolve().parts for path in paths]
    pairs = zip(reversed(parts[0]), reversed(parts[1]), strict=False)
    depth = next((count for count, (one, other) in enumerate(pairs, 1) if one != other), 1)
    return ["/".join(own[-depth:]) for own in parts]
