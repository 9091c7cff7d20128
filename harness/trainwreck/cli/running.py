"""The options, and the run with its reports, that the bench's commands share."""

import signal
import sys
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainwreck.cli.output import print_text
from trainwreck.errors import InputError

if TYPE_CHECKING:
    from trainwreck.bench.case import Case
    from trainwreck.bench.plan import Request
    from trainwreck.bench.results import Results

DEFAULT_TIME_LIMIT = 300.0
MAX_SEEDS = 100
MAX_DEFAULT_JOBS = 4  # each takes up to 1.5 GB


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


Ids = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[ID...]", help="The cases and controls to run, or a report such as mt5. By default, all."
    ),
]
CasesFolder = Annotated[
    Path | None,
    typer.Option(
        "--cases-dir", metavar="DIR", help="A folder of your own cases, in place of the shipped ones."
    ),
]
Seeds = Annotated[int, typer.Option(min=1, max=MAX_SEEDS, metavar="N", help="Run seeds 0 to N-1.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where the reports and the runs go.")]
TrainsOn = Annotated[Device, typer.Option(help="What the cases train on.")]
TimeLimit = Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="For one seed of one arm.")]
Resume = Annotated[
    bool,
    typer.Option("--resume", help="Keep each finished run whose script is unchanged, and score it anew."),
]
Jobs = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help=f"Processes at a time. By default one a core, {MAX_DEFAULT_JOBS} at most."
    ),
]


def default_jobs(device: Device = Device.cpu) -> int:
    from trainwreck.bench.machine import cores

    return min(cores(), MAX_DEFAULT_JOBS) if device == Device.cpu else 1


def run_and_report(
    chosen: Sequence["Case"],
    request: "Request",
    old: "Results | None" = None,
    for_library: bool = False,
    then: Callable[["Results"], "Results"] = lambda results: results,
) -> tuple["Results", int]:
    """Returns the results and the exit status. `then` may add to the results before they are reported."""
    if sys.platform == "win32":
        raise InputError("the bench forks its arms, which Windows cannot do; run it under WSL")

    from trainwreck.bench import machine
    from trainwreck.bench.comparison import compare
    from trainwreck.bench.folder import claimed
    from trainwreck.bench.scaffold import left_to_fill
    from trainwreck.bench.suite import run_suite

    exit_on_signals("\nStopped. Finished runs are kept: add --resume to go on from them.")
    machine.require(
        ["matplotlib", *(name for case in chosen for name in case.declared.libraries)], "this run"
    )
    if request.device == "cuda" and not machine.gpus():
        raise InputError("--device cuda needs a GPU, and torch finds none")

    # These need matplotlib, so they come after the check; and before the training, which a fault would waste.
    from trainwreck.bench.report.changes import comparison_text
    from trainwreck.bench.report.page import write_reports
    from trainwreck.bench.report.terminal import print_results

    with claimed(request.out):
        results = then(run_suite(chosen, request, tell))
        comparison = compare(old, results, for_library) if old else None
        write_reports(results, request.out, comparison, [case.folder for case in chosen])
    print_results(results, request.out)
    for case in chosen:
        if left := left_to_fill(case.folder):
            print_text("\n  ".join([f"\n{case.id} is not finished. Left to fill in:", *left]))
    if comparison is None:
        return results, results.exit_status
    print_text("\n" + comparison_text(comparison))
    skipped = any(case.status == "skipped" for case in results.everything)
    return results, 1 if comparison.regressed else 3 if skipped else 0


def rewrite_reports(out: Path, results: Callable[[], "Results"]) -> "Results":
    """For a command that trains nothing. `results` is called while the folder is held."""
    from trainwreck.bench import machine
    from trainwreck.bench.folder import claimed

    machine.require(["matplotlib"], "the report")

    from trainwreck.bench.report.page import write_reports

    with claimed(out):
        write_reports(found := results(), out)
    return found


def tell(progress: str) -> None:
    print(progress, file=sys.stderr)


def exit_on_signals(farewell: str) -> None:
    """By an exception, so that the processes are ended on the way out."""

    def stop(number: int, _: object) -> None:
        tell(farewell)
        sys.exit(128 + number)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
