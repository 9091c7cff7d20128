"""Scores a solver: `python -m tools.tasks.solvers` hands the tasks out, collects the work, and grades it."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from tools.tasks import patches
from tools.tasks.check import Tasks
from tools.tasks.committed import GRADED, GRADES, SOLVERS, Graded, read_about, read_grades
from trainwreck.bench.processes import side_by_side
from trainwreck.bench.tasks import grading
from trainwreck.bench.tasks.exporting import Entry, read_index
from trainwreck.bench.tasks.spec import OUTPUT, PROJECT, SCRIPT, TESTS, VERDICT, read_spec
from trainwreck.cli import running
from trainwreck.errors import InputError, exit_on_bad_input

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
Desk = Annotated[Path, typer.Argument(help="The solver's folder, outside the checkout.")]
CodeOnly = Annotated[bool, typer.Option("--code-only", help="The solver gets neither data/ nor base_model/.")]
INSTRUCTION, COPY = "instruction.md", "project"


@app.command("hand-out")
def hand_out(tasks: Tasks, desk: Desk, code_only: CodeOnly = False) -> None:
    """Copy each task's instruction and project to DESK/TASK/, and nothing that holds an answer."""
    entries = read_index(tasks)
    if desk.exists() and any(desk.iterdir()):
        raise InputError(f"{desk} is not empty")
    hidden = shutil.ignore_patterns("data", "base_model") if code_only else None
    for entry in sorted(
        entries, key=lambda entry: entry.task
    ):  # so that the files' times do not pair the twins
        shutil.copytree(
            tasks / entry.task / PROJECT, desk / entry.task / COPY, ignore=hidden, copy_function=shutil.copy
        )
        shutil.copy(tasks / entry.task / INSTRUCTION, desk / entry.task)


@app.command()
def detectors(desk: Desk, jobs: running.Jobs = None) -> None:
    """Solve the audits in DESK with our detectors alone. They repair nothing."""
    audits = [
        file.with_name(COPY) for file in sorted(desk.glob(f"*/{INSTRUCTION}")) if VERDICT in file.read_text()
    ]
    for line in side_by_side(_audit, audits, jobs or running.default_jobs()):
        running.tell(line)


@app.command()
def collect(
    tasks: Tasks,
    desk: Desk,
    name: Annotated[str, typer.Argument(help=f"Its folder in {SOLVERS}, which holds its solver.toml.")],
    code_only: CodeOnly = False,
    audits_only: Annotated[bool, typer.Option("--audits-only", help="The solver took no complaint.")] = False,
) -> None:
    """Keep the work in DESK as one patch a task. A task that is not there was not tried."""
    read_about(SOLVERS / name)
    for entry in read_index(tasks):
        if (copy := desk / entry.task / COPY).is_dir() and (entry.mode == "audit" or not audits_only):
            patch = patches.patch_between(tasks / entry.task / PROJECT, copy, with_deletions=not code_only)
            (SOLVERS / name / f"{entry.task}.patch").write_bytes(patch)


@app.command()
def grade(
    tasks: Tasks,
    names: Annotated[list[str] | None, typer.Argument(help="The solvers. By default, all.")] = None,
    jobs: running.Jobs = None,
) -> None:
    """Grade the committed patches. This runs the solvers' code, with your rights."""
    folders = [SOLVERS / name for name in names] if names else sorted(filter(Path.is_dir, SOLVERS.glob("*")))
    entries = read_index(tasks)
    specs = [read_spec(tasks / entry.task / TESTS) for entry in entries]
    for folder in folders:
        read_about(folder)
    grading.prepare_to_grade(specs)
    for folder in folders:
        grades = {one.task: one for one in read_grades(folder)}
        work = [
            (tasks, entry, patch) for entry in entries if (patch := folder / f"{entry.task}.patch").exists()
        ]
        for new in side_by_side(_grade, work, jobs or running.default_jobs()):
            was = (
                f", and was {old.reward}"
                if (old := grades.get(new.task)) and old.reward != new.reward
                else ""
            )
            running.tell(f"{folder.name}, {new.case}, {new.mode}: {new.reward}{was}. {new.reason}")
            grades[new.task] = new
        ordered = sorted(grades.values(), key=lambda one: (one.case, one.mode, one.healthy))
        (folder / GRADES).write_bytes(GRADED.dump_json(ordered, indent=1) + b"\n")


def _grade(work: tuple[Path, Entry, Path]) -> Graded:
    tasks, entry, patch = work
    with TemporaryDirectory() as folder:
        project = shutil.copytree(tasks / entry.task / PROJECT, Path(folder, COPY))
        patches.apply(patch, project)
        found = grading.grade(tasks / entry.task / TESTS, project)
    revision = read_spec(tasks / entry.task / TESTS).revision
    return Graded.model_validate(entry.model_dump() | asdict(found) | {"revision": revision})


def _audit(project: Path) -> str:
    def trainwreck(*words: str) -> str:
        command = [sys.executable, "-m", "trainwreck", *words]
        return subprocess.run(command, cwd=project, capture_output=True, text=True, check=False).stdout

    with TemporaryDirectory() as recording:
        trainwreck("watch", "--out", recording, SCRIPT)
        reports = [json.loads(trainwreck("diagnose", path, "--json") or "{}") for path in (recording, OUTPUT)]
    if not reports[0]:
        raise InputError(f"{project}: the run was not recorded")
    findings = [finding for report in reports for finding in report.get("findings", [])]
    alarms = sorted(
        {finding["detector"] for finding in findings if finding["severity"] in ("warning", "error")}
    )
    reason = ", ".join(alarms) or "no alarm"
    (project / VERDICT).write_text(json.dumps({"healthy": not alarms, "reason": reason}) + "\n")
    return f"{project.parent.name}: {reason}"


if __name__ == "__main__":
    with exit_on_bad_input():
        app()
