"""`trainwreck list` and `trainwreck cases`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainwreck.cli.output import Json, print_json, print_text
from trainwreck.cli.running import (
    DEFAULT_TIME_LIMIT,
    CasesFolder,
    Device,
    Ids,
    Jobs,
    Out,
    Resume,
    Seeds,
    TimeLimit,
    TrainsOn,
    default_jobs,
    run_and_report,
)
from trainwreck.errors import InputError

if TYPE_CHECKING:
    from trainwreck.bench.case import Case
    from trainwreck.bench.results import Results

DEFAULT_OUT = Path("out") / "cases"


def list_cases(
    as_json: Json = False,
    controls: Annotated[bool, typer.Option("--controls", help="List the healthy controls instead.")] = False,
    cases_dir: CasesFolder = None,
) -> None:
    """List the benchmark's cases."""
    from trainwreck.bench.case import load_cases

    keys = {"title", "family", "source", "symptoms", "libraries"}
    keys |= {"fidelity", "cause_status", "harm", "lies_in", "reported"}
    found = [
        {"id": case.id, **case.declared.model_dump(include=keys), "has_task": case.task is not None}
        for case in load_cases(root=cases_dir)
        if case.is_control == controls
    ]
    if as_json:
        print_json(found)
        return

    from trainwreck.bench.report.terminal import print_table

    columns = {"id": "Case", "family": "Family", "fidelity": "Fidelity", "title": "Report"}
    if controls:
        columns = {"id": "Control", "family": "Family", "title": "Run"}
    print_table(list(columns.values()), [[case[key] for key in columns] for case in found])


def cases(
    ids: Ids = None,
    seeds: Seeds = 1,
    attempts: Annotated[
        bool, typer.Option("--attempts", help="Also run the attempts that do not fix each case.")
    ] = False,
    out: Out = DEFAULT_OUT,
    device: TrainsOn = Device.cpu,
    resume: Resume = False,
    jobs: Jobs = None,
    time_limit: TimeLimit = DEFAULT_TIME_LIMIT,
    library: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only what uses this library, judged for its maintainer."),
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Compare with these results, and fail only on a regression."),
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run part I of N, for `trainwreck merge`.")
    ] = None,
    cases_dir: CasesFolder = None,
) -> None:
    """Run the cases and the healthy controls, and score the detectors on them.

    Exits with 0 if each behaved as declared, 1 if one did not, 2 on bad usage, 3 if one was skipped.
    """
    from trainwreck.bench import selection
    from trainwreck.bench.case import load_cases, reports
    from trainwreck.bench.plan import Request

    part = None if shard is None else selection.parse_shard(shard)
    chosen = load_cases(ids or (), cases_dir)
    words = ["trainwreck cases", *(ids or ()), f"--seeds {seeds}", *["--attempts"] * attempts]
    words.append(f"--device {device}")
    if library is not None:
        chosen = selection.using(library, chosen, "cases", lambda case: case.declared.libraries)
        words.append(f"--library {library}")
    old = _baseline(baseline.expanduser(), chosen, device) if baseline else None
    if part:
        chosen = selection.shard_of(chosen, *part)
    slots = jobs or default_jobs(device)
    request = Request(
        " ".join(words), out.expanduser(), slots, time_limit, seeds, attempts, device.value, resume, part
    )
    results, status = run_and_report(chosen, request, old, for_library=library is not None)
    gone = {case.id for case in results.cases if case.is_gone}
    for report in reports(cases_dir).values() if ids else ():
        if report.stack and (lead := report.cases[0]) in gone:
            print_text(
                f"\n{lead} fails only on older releases. To run it on those, in a checkout:\n"
                f"  nox -s cases -- {lead} --stack {report.stack}"
            )
    raise typer.Exit(status)


def _baseline(path: Path, chosen: Sequence["Case"], device: Device) -> "Results":
    """Refuses one that cannot serve now, not after the training."""
    from trainwreck.bench.comparison import require_device
    from trainwreck.bench.results import read_results

    old = read_results(path)
    require_device(old, device.value)
    if not {case.id for case in chosen} & {case.id for case in old.everything if case.status != "skipped"}:
        raise InputError(f"{path} has results for none of these cases, so there is nothing to compare")
    return old
