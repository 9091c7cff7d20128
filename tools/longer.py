"""Tests each case's declared `harm`: `python -m tools.longer [ID...]` trains it for four times the steps."""

import ast
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from trainwreck.bench.case import BROKEN, FIXED, Case, load_cases
from trainwreck.bench.folder import claimed
from trainwreck.bench.plan import Request
from trainwreck.bench.report import wording
from trainwreck.bench.report.terminal import print_table
from trainwreck.bench.results import CaseResult
from trainwreck.bench.suite import run_suite
from trainwreck.cli import running
from trainwreck.errors import InputError, exit_on_bad_input

OUT = Path("out") / "longer"
TIMES = 4
_LENGTH = re.compile(r"STEPS(_PER_\w+)?|EPOCHS")


def lengthened(script: str) -> str | None:
    """The script with its constants STEPS and EPOCHS multiplied. None where it has neither."""
    tree, found = ast.parse(script), False
    for line in tree.body:
        if not isinstance(line, ast.Assign):
            continue
        names, values = (getattr(side, "elts", [side]) for side in (line.targets[0], line.value))
        for name, value in zip(names, values, strict=False):
            number = value.value if isinstance(value, ast.Constant) else None
            if _LENGTH.fullmatch(getattr(name, "id", "")) and isinstance(number, int):
                value.value, found = number * TIMES, True
    return ast.unparse(tree) if found else None


def longer(ids: running.Ids = None, seeds: running.Seeds = 1, jobs: running.Jobs = None) -> None:
    """Exits with 1 where a harm to the model is declared and `broken` now meets the bound."""
    slots = jobs or running.default_jobs()
    limit = TIMES * running.DEFAULT_TIME_LIMIT
    request = Request("python -m tools.longer", OUT, slots, limit, seeds)
    with TemporaryDirectory() as folder, claimed(OUT):
        chosen = [case for case in load_cases(ids or ()) if not (case.is_control or case.is_gone)]
        copied = [case.id for case in chosen if _copy(case, Path(folder))]
        if not copied:
            raise InputError("none of these cases bites here and has a constant STEPS or EPOCHS")
        results = run_suite(load_cases(copied, Path(folder)), request, running.tell)
    rows = [_row(case) for case in results.cases]
    print_table(["Case", "Harm", "Bound", BROKEN, FIXED, "Still fails"], rows)
    if left_out := [case.id for case in chosen if case.id not in copied]:
        print(f"Not run, for want of a constant STEPS or EPOCHS: {', '.join(left_out)}")
    raise typer.Exit(any(case.harm == "model" and not _still_fails(case) for case in results.cases))


def _copy(case: Case, shelf: Path) -> bool:
    script = lengthened(case.script.read_text(encoding="utf-8"))
    if script:
        shutil.copytree(case.folder, shelf / case.id)
        (shelf / case.id / case.script.name).write_text(script, encoding="utf-8")
    return bool(script)


def _still_fails(case: CaseResult) -> bool:
    return 0 < case.seeds == case.as_declared(BROKEN)


def _row(case: CaseResult) -> list[str]:
    outcomes = [wording.summary([run.outcome for run in case.finished(arm)]) for arm in (BROKEN, FIXED)]
    verdict = wording.yes_no(_still_fails(case)) if case.ran else case.status
    return [case.id, case.harm or wording.NOT_MEASURED, str(case.bound), *outcomes, verdict]


if __name__ == "__main__":
    with exit_on_bad_input():
        typer.run(longer)
