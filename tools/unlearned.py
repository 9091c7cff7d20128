"""Tests each case's bound: `python -m tools.unlearned [ID...]` runs its healthy arm at a learning rate of 0."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from trainwreck.bench.case import Case, load_cases
from trainwreck.bench.folder import claimed
from trainwreck.bench.job import Job, read_receipt
from trainwreck.bench.plan import Request, plan_case
from trainwreck.bench.report import wording
from trainwreck.bench.report.terminal import print_table
from trainwreck.bench.sources import library_imports
from trainwreck.bench.suite import run_jobs
from trainwreck.cli import running
from trainwreck.errors import exit_on_bad_input

OUT = Path("out") / "unlearned"
FAILS, MEETS, NOT_RUN = "fails", "meets", "did not run"
# Base models are built in a process of their own, which this does not reach.
_PREAMBLE = """\
from torch.optim.optimizer import register_optimizer_step_pre_hook

def _hold_the_weights(optimizer, *_):
    for group in optimizer.param_groups:
        group["lr"] = 0.0

register_optimizer_step_pre_hook(_hold_the_weights)
"""


def without_learning(cases: list[Case], request: Request) -> dict[str, tuple[float | None, str]]:
    """Each case's outcome where no optimizer moves a weight, and what its bound makes of that."""
    with TemporaryDirectory() as shelf, claimed(request.out):
        plans = [plan_case(_copy(case, Path(shelf)), request) for case in cases]
        healthy = {
            plan.preparation: [
                replace(job, is_checked=False) for job in plan.arms if job.arm == plan.case.healthy_arm
            ]
            for plan in plans
            if not plan.skipped
        }
        run_jobs(healthy, library_imports(plan.case.folder for plan in plans), request, running.tell)
        return {plan.case.id: _judge(plan.case, healthy.get(plan.preparation, [])) for plan in plans}


def unlearned(ids: running.Ids = None, jobs: running.Jobs = None) -> None:
    """Exits with 1 where a model that learned nothing meets the bound, or the arm did not run."""
    slots = jobs or running.default_jobs()
    request = Request("python -m tools.unlearned", OUT, slots, running.DEFAULT_TIME_LIMIT)
    cases = load_cases(ids or ())
    found = without_learning(cases, request)
    rows = [
        [case.id, str(case.bound), wording.number(found[case.id][0]), found[case.id][1]] for case in cases
    ]
    print_table(["Case", "Bound", "Outcome", "Verdict"], rows)
    raise typer.Exit(any(verdict != FAILS for _, verdict in found.values()))


def _copy(case: Case, shelf: Path) -> Case:
    copy = replace(case, folder=shutil.copytree(case.folder, shelf / case.id))
    copy.script.write_text(_PREAMBLE + case.script.read_text(encoding="utf-8"), encoding="utf-8")
    return copy


def _succeeded(job: Job) -> bool:
    receipt = read_receipt(job.folder)
    return receipt is not None and receipt.error is None


def _judge(case: Case, jobs: list[Job]) -> tuple[float | None, str]:
    if not jobs or not _succeeded(jobs[0]) or not jobs[0].outcome.exists():
        return None, NOT_RUN
    outcome = json.loads(jobs[0].outcome.read_text(encoding="utf-8"))["outcome"]
    return outcome, MEETS if case.bound.is_met_by(outcome) else FAILS


if __name__ == "__main__":
    with exit_on_bad_input():
        typer.run(unlearned)
