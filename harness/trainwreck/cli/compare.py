"""`trainwreck compare` and `trainwreck merge`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from trainwreck.cli.compare_runs import compare_two_runs, put_markdown
from trainwreck.cli.output import AllJobs, Json, print_text
from trainwreck.cli.running import rewrite_reports
from trainwreck.errors import InputError

_RECOGNISED_WITHIN_BYTES = 2**16


class CompareCommand(TyperCommand):
    """Lets `--markdown` stand without a file, as it does for `diagnose`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--markdown" in args:
            at = args.index("--markdown")
            bare = [*args[:at], "--markdown=-", *args[at + 1 :]]
            _, extra, _ = self.make_parser(ctx).parse_args(list(bare))
            if not extra:  # a file would be a third path
                args = bare
        return super().parse_args(ctx, args)


def compare(
    old: Annotated[
        Path,
        typer.Argument(
            metavar="OLD",
            help="The good run: a recording or a log. Or the suite's results.json, or its folder.",
        ),
    ],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The same, of the bad or later run.")],
    as_json: Json = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write an offline page with both runs' curves.")
    ] = None,
    text: Annotated[
        bool | None,
        typer.Option(help="With --no-text the report is safe to post: no training text or paths."),
    ] = None,
    old_run: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Which of OLD's runs, from 0, if it has several.")
    ] = None,
    new_run: Annotated[int | None, typer.Option(min=0, metavar="N", help="The same for NEW.")] = None,
    all_jobs: AllJobs = False,
    loss: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The column or key of the logs that is the training loss."),
    ] = None,
    markdown: Annotated[
        Path | None,
        typer.Option(metavar="[FILE]", help="Print Markdown, and nothing else. With a file, write it there."),
    ] = None,
    for_library: Annotated[
        bool,
        typer.Option("--for-library", help="For results: a library's fixed bug is no regression."),
    ] = False,
) -> None:
    """Find where two runs part, or say what changed between two results of the suite.

    Exits with 0 if the runs are the same or nothing regressed, 1 if not, 2 on bad usage or unreadable input.
    """
    old, new = old.expanduser(), new.expanduser()
    for path in (old, new):
        if not os.path.lexists(path) and str(path) != "-":
            raise InputError(f"cannot read {path}: there is no such file or folder")
    markdown = markdown and markdown.expanduser()
    if markdown and str(markdown) != "-":
        if markdown.suffix == ".json" or markdown.resolve() in (old.resolve(), new.resolve()):
            raise InputError(f"--markdown takes the file to write, and {markdown} looks like an input")
    elif markdown and as_json:
        raise InputError("--json and --markdown both write to standard output. Choose one.")
    if _holds_results(old) or _holds_results(new) or for_library:
        if as_json or html or loss or old_run is not None or new_run is not None:
            raise InputError(
                "--json, --html, --loss, --old-run and --new-run are for runs, and not for the suite's results"
            )
        _compare_results(old, new, markdown, for_library)
    else:
        compare_two_runs([old, new], [old_run, new_run], all_jobs, as_json, html, markdown, loss, text)


def _holds_results(path: Path) -> bool:
    from trainwreck.bench.results import GENERATOR
    from trainwreck.run.recording import is_recording

    try:
        if path.is_dir():
            return not is_recording(path) and _holds_results(path / "results.json")
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            start = file.read(_RECOGNISED_WITHIN_BYTES)
    except OSError:
        return False
    return GENERATOR.encode() in start or (path.suffix == ".json" and b'"cases":' in start)


def _compare_results(old: Path, new: Path, markdown: Path | None, for_library: bool) -> None:
    from trainwreck.bench import comparison
    from trainwreck.bench.report.changes import comparison_markdown, comparison_text
    from trainwreck.bench.results import read_results

    found = comparison.compare(read_results(old), read_results(new), for_library)
    if not found.compared:
        raise InputError(f"no case was run in both {old} and {new}, so there is nothing to compare")
    if not (markdown and put_markdown(comparison_markdown(found), markdown)):
        print_text(comparison_text(found))
    raise typer.Exit(int(found.regressed))


def merge(
    shards: Annotated[
        list[Path], typer.Argument(metavar="SHARD...", help="Each shard's results.json, or its folder.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the reports go.")] = Path("out") / "merged",
) -> None:
    """Join the results of `trainwreck cases --shard I/N`. Exits as one whole run would."""
    from trainwreck.bench.merging import merged
    from trainwreck.bench.report.terminal import print_results
    from trainwreck.bench.results import read_results

    results = merged([read_results(path.expanduser()) for path in shards])
    print_results(rewrite_reports(out.expanduser(), lambda: results), out.expanduser())
    raise typer.Exit(results.exit_status)
