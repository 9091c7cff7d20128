"""What `nox -s stacks` runs in each stack's environment."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tools.committed import STACKS, read_stacks
from tools.stack_tables import stack_matrix
from trainwreck.bench.case import load_cases
from trainwreck.bench.plan import Request
from trainwreck.bench.report.terminal import print_table
from trainwreck.bench.results import Results
from trainwreck.bench.scoring import ADMISSION_SEEDS, assembled
from trainwreck.bench.suite import run_suite
from trainwreck.cli import running
from trainwreck.errors import exit_on_bad_input

OUT = Path("out") / STACKS.name
app = typer.Typer(pretty_exceptions_enable=False, add_completion=False)


@app.command()
def run(
    stack: Annotated[str, typer.Option()], ids: running.Ids = None, resume: running.Resume = False
) -> None:
    """One seed of the suite, and all that admission needs of the bugs that upstream has fixed."""
    chosen = load_cases(ids or ())
    command = " ".join(["nox -s stacks", *(["--", *ids] if ids else [])])
    slots = running.default_jobs()
    request = Request(command, OUT / stack, slots, running.DEFAULT_TIME_LIMIT, resume=resume)

    def add_fixed_bugs(results: Results) -> Results:
        thorough = replace(request, seeds=ADMISSION_SEEDS, attempts=True)
        bugs = run_suite([case for case in chosen if case.bites_on], thorough, running.tell)
        seconds = round(results.environment.seconds + bugs.environment.seconds, 1)
        scored = sorted([*results.everything, *bugs.everything], key=lambda case: case.id)
        return assembled(results.environment.model_copy(update={"seconds": seconds}), scored)

    others = [case for case in chosen if not case.bites_on]
    status = running.run_and_report(others, request, read_stacks(STACKS).get(stack), then=add_fixed_bugs)[1]
    raise typer.Exit(status)


@app.command()
def show() -> None:
    """Set the stacks' results side by side."""
    print_table(*stack_matrix(read_stacks(OUT)))


if __name__ == "__main__":
    with exit_on_bad_input():
        app()
