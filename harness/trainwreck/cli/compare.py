"""`trainwreck compare` and `trainwreck merge`."""

from pathlib import Path
from typing import Annotated

import typer

from trainwreck.cli.output import print_text
from trainwreck.errors import InputError


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A results.json, or the folder that holds it.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The same, from a later run.")],
    markdown: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write Markdown for a pull request. With -, print only that."),
    ] = None,
    for_library: Annotated[
        bool,
        typer.Option("--for-library", help="Judge as a library's maintainer: a fixed bug is no regression."),
    ] = False,
) -> None:
    """Say what changed between two results.

    Exits with 0 if nothing regressed, 1 on a regression, 2 on bad usage or unreadable input.
    """
    from trainwreck.bench import comparison
    from trainwreck.bench.report.changes import comparison_markdown, comparison_text
    from trainwreck.bench.results import read_results

    found = comparison.compare(read_results(old.expanduser()), read_results(new.expanduser()), for_library)
    if not found.compared:
        raise InputError(f"no case was run in both {old} and {new}, so there is nothing to compare")
    if str(markdown) == "-":
        print_text(comparison_markdown(found))
        raise typer.Exit(int(found.regressed))
    if markdown:
        markdown = markdown.expanduser()
        if markdown.suffix == ".json":
            raise InputError(f"--markdown takes the file to write, and {markdown} looks like results")
        try:
            markdown.parent.mkdir(parents=True, exist_ok=True)
            markdown.write_text(comparison_markdown(found), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {markdown}: {error.strerror}") from error
    print_text(comparison_text(found))
    raise typer.Exit(int(found.regressed))


def merge(
    shards: Annotated[
        list[Path], typer.Argument(metavar="SHARD...", help="Each shard's results.json, or its folder.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the reports go.")] = Path("out") / "merged",
) -> None:
    """Join the results of `trainwreck cases --shard I/N`. Exits as one whole run would."""
    from trainwreck.bench.folder import claimed
    from trainwreck.bench.merging import merged
    from trainwreck.bench.results import read_results
    from trainwreck.bench.suite import check_machine

    results = merged([read_results(path.expanduser()) for path in shards])
    check_machine([], "cpu")

    from trainwreck.bench.report.terminal import print_results
    from trainwreck.bench.report.write import write_reports

    with claimed(out := out.expanduser()):
        write_reports(results, out)
    print_results(results, out)
    raise typer.Exit(results.exit_status)
