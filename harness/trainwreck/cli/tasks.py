"""`trainwreck export` and `trainwreck grade`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from trainwreck.bench.tasks.spec import TESTS, TIME_LIMIT
from trainwreck.cli.output import Json, print_json, print_text
from trainwreck.cli.running import CasesFolder, Jobs, default_jobs, tell
from trainwreck.errors import InputError, refuse_windows


def export(
    out: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The folder for the tasks and index.json.")
    ],
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="The cases. By default, all that have a task."),
    ] = None,
    jobs: Jobs = None,
    cases_dir: CasesFolder = None,
) -> None:
    """Turn cases into tasks for a language model or any other solver, in Harbor's layout."""
    refuse_windows()
    from trainwreck.bench import machine
    from trainwreck.bench.case import load_cases
    from trainwreck.bench.tasks import exporting

    asked = [case for case in load_cases(ids or (), cases_dir) if ids or case.task]
    machine.require(["ruff", *(name for case in asked for name in case.declared.libraries)], "exporting")
    reasons = {case.id: reason for case in asked if (reason := exporting.why_no_task(case))}
    for name, reason in reasons.items():
        if ids:
            raise InputError(
                f"{name} cannot be exported: {reason}. `trainwreck list --json` shows which can."
            )
        tell(f"{name} is left out: {reason}")
    if not (chosen := [case for case in asked if case.id not in reasons]):
        raise InputError("none of the cases can be exported")
    entries = exporting.export(chosen, out.expanduser(), jobs or default_jobs(), tell)
    print_text(
        f"Tasks written to {out}: {len(entries)}. {exporting.INDEX} holds the answers, so keep it from solvers."
    )


def grade(
    task: Annotated[Path, typer.Argument(help="A task's folder, from `trainwreck export`.")],
    project: Annotated[Path, typer.Argument(help="The solver's copy of the task's environment/project.")],
    as_json: Json = False,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, max=86_400, help="For the solver's training.")
    ] = TIME_LIMIT,
) -> None:
    """Train again from a solver's files, and measure what was saved. This runs the solver's code, with your rights.

    Exits with 0 once it has a reward, whether that is 1 or 0, and with 2 on bad usage.
    """
    refuse_windows()
    from trainwreck.bench.tasks import grading
    from trainwreck.bench.tasks.spec import read_spec
    from trainwreck.report.text import plain

    tests, project = task.expanduser() / TESTS, project.expanduser()
    spec = read_spec(tests)
    if not project.is_dir():
        raise InputError(f"{project} is no folder. Give the solver's copy of the task's environment/project.")
    grading.prepare_to_grade([spec])
    found = grading.grade(tests, project, time_limit)
    if as_json:
        print_json(asdict(found))
        return
    printed = (found.log_tail or "").splitlines()
    print_text(
        "\n".join([f"Reward: {found.reward}", plain(found.reason), *(f"  {plain(line)}" for line in printed)])
    )
