"""Tests the tasks: `python -m tools.tasks.check TASKS [ID...]` grades the true fix and each cheat on every one."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from tools.tasks.committed import CHECKS
from tools.tasks.trials import giveaways, run_trial, trials_of
from trainwreck.bench import machine
from trainwreck.bench.processes import side_by_side
from trainwreck.bench.tasks.exporting import read_index
from trainwreck.bench.tasks.grading import prepare_to_grade
from trainwreck.bench.tasks.spec import TESTS, read_spec
from trainwreck.cli import running
from trainwreck.errors import InputError, exit_on_bad_input

Tasks = Annotated[Path, typer.Argument(help="The folder that `trainwreck export` wrote.")]


def check(
    tasks: Tasks,
    ids: running.Ids = None,
    jobs: running.Jobs = None,
    keep: Annotated[bool, typer.Option("--keep", help=f"Put the results into {CHECKS}.")] = False,
) -> None:
    """Exits with 1 where a fix earns 0, a cheat earns 1, or a project holds a word of ours."""
    entries = [entry for entry in read_index(tasks) if not ids or entry.case in ids]
    if not entries:
        raise InputError(f"{tasks} holds no task of these cases")
    specs = {entry.task: read_spec(tasks / entry.task / TESTS) for entry in entries}
    prepare_to_grade(list(specs.values()))
    faults = [f"{entry.case}: {fault}" for entry in entries for fault in giveaways(tasks / entry.task)]
    trials = [trial for entry in entries for trial in trials_of(tasks / entry.task)]

    found: dict[str, dict[str, Any]] = {
        entry.task: entry.model_dump(exclude={"task"})
        | {"revision": specs[entry.task].revision, "trials": {}}
        for entry in entries
    }
    slots = jobs or running.default_jobs()
    for trial, tried in zip(trials, side_by_side(run_trial, trials, slots), strict=True):
        spec = specs[trial.task.name]
        line = f"{spec.case}, {spec.mode} of {spec.arm}, {trial.name}: {tried.reward}. {tried.reason}"
        running.tell(line)
        faults += [line] * (tried.reward != trial.earns)
        found[trial.task.name]["trials"][trial.name] = {
            name: value for name, value in asdict(tried).items() if name != "reason"
        }
    if keep:
        earlier = json.loads(CHECKS.read_bytes())["tasks"] if ids and CHECKS.exists() else {}
        document = {
            "hardware": machine.hardware("cpu"),
            "versions": machine.versions(),
            "tasks": earlier | found,
        }
        CHECKS.parent.mkdir(parents=True, exist_ok=True)
        CHECKS.write_text(json.dumps(document, indent=1, sort_keys=True) + "\n", encoding="utf-8")
    print("\n".join([f"Gradings: {len(trials)}. Faults: {len(faults)}.", *faults]))
    raise typer.Exit(bool(faults))


if __name__ == "__main__":
    with exit_on_bad_input():
        typer.run(check)
