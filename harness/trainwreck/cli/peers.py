"""`trainwreck peers` and `trainwreck score`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainwreck.cli import running
from trainwreck.errors import InputError

if TYPE_CHECKING:
    from trainwreck.bench.results import Results

Tools = Annotated[
    list[str] | None,
    typer.Option(
        "--tool", metavar="NAME", help="Only this tool, or the one in this .py file; may be repeated."
    ),
]


def peers(
    ids: running.Ids = None,
    names: Tools = None,
    costly: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Run the costly tools too on this case; may be repeated."),
    ] = None,
    seeds: running.Seeds = 1,
    out: running.Out = Path("out") / "peers",
    device: running.TrainsOn = running.Device.cpu,
    resume: running.Resume = False,
    jobs: running.Jobs = None,
    time_limit: running.TimeLimit = running.DEFAULT_TIME_LIMIT,
    cases_dir: running.CasesFolder = None,
) -> None:
    """Run the cases under other diagnostics too, and score them all by one rule.

    Exits as `trainwreck cases` does: a tool that misses, or cannot run, is a result.
    """
    from trainwreck.bench.case import load_cases
    from trainwreck.bench.peers.registry import choose_tools
    from trainwreck.bench.plan import Request
    from trainwreck.bench.scoreboard.scores import with_tools
    from trainwreck.bench.scoreboard.training import train_under_tools

    chosen, tools = load_cases(ids or (), cases_dir), choose_tools(names or ())
    if strangers := set(costly or ()) - {case.id for case in chosen}:
        raise InputError(
            f"--costly names {', '.join(sorted(strangers))}, which is not among the cases to run"
        )
    if idle := [name for name, tool in tools.items() if names and tool.costly and not costly]:
        raise InputError(f"{idle[0]} takes minutes for each run, so name its cases with --costly ID")
    words = ["trainwreck peers", *(ids or ()), *(f"--tool {name}" for name in (tools if names else ()))]
    words += [*(f"--costly {name}" for name in costly or ()), f"--seeds {seeds} --device {device}"]
    slots = jobs or running.default_jobs(device)
    request = Request(
        " ".join(words), out.expanduser(), slots, time_limit, seeds, False, device.value, resume
    )
    started = time.monotonic()

    def add_tools(results: "Results") -> "Results":
        ran = {case.id for case in results.everything if case.ran}
        train_under_tools(
            [case for case in chosen if case.id in ran], tools, costly or (), request, running.tell
        )
        results = with_tools(results, tools, request.out)
        results.environment.seconds = round(time.monotonic() - started, 1)
        return results

    raise typer.Exit(running.run_and_report(chosen, request, then=add_tools)[1])


def score(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The output folder of `trainwreck cases` or `peers`.")
    ],
    names: Tools = None,
) -> None:
    """Score other tools on the kept logs and recordings of an earlier run, with no training.

    Their scores are added to the reports in DIR.
    """
    from trainwreck.bench.folder import RUNS
    from trainwreck.bench.peers.registry import choose_tools, installed_version
    from trainwreck.bench.report.terminal import print_scoreboard
    from trainwreck.bench.results import read_results
    from trainwreck.bench.scoreboard.scores import with_tools

    folder, tools = folder.expanduser(), choose_tools(names or ())
    results = read_results(folder)
    if not any((folder / RUNS / case.id).is_dir() for case in results.everything):
        raise InputError(f"{folder} holds no kept runs; give the output folder of `trainwreck cases`")
    untrained = [
        name for name, tool in tools.items() if tool.trains and not any(folder.glob(f"{RUNS}/*/tools/{name}"))
    ]
    if names and untrained:
        raise InputError(
            f"{untrained[0]} attaches to a live run: use `trainwreck peers --tool {untrained[0]}`"
        )
    tools = {
        name: tool
        for name, tool in tools.items()
        if name not in untrained and installed_version(tool) is not None
    }
    if not tools:
        raise InputError("no tool that reads logs or recordings is installed")
    print_scoreboard(running.rewrite_reports(folder, lambda: with_tools(results, tools, folder)))
    print(f"Report: {folder / 'index.html'}")
