"""What `nox -s baseline` runs, in the root of a checkout."""

from pathlib import Path
from typing import Annotated

import typer

from tools.committed import BASELINE, PEERS, STACKS, renewed
from tools.pages import page_with, write_docs
from trainwreck.bench.case import case_folders, load_cases, shelves
from trainwreck.bench.collect import labels_of
from trainwreck.bench.peers.registry import LOG, evidence_of, load_tool, tool_names
from trainwreck.bench.plan import Request
from trainwreck.bench.results import Results, read_results, results_json
from trainwreck.bench.scaffold import left_to_fill
from trainwreck.bench.scoreboard.scores import with_tools
from trainwreck.bench.scoring import ADMISSION_SEEDS
from trainwreck.cli.running import DEFAULT_TIME_LIMIT, Ids, Jobs, Resume, default_jobs, run_and_report
from trainwreck.errors import InputError, exit_on_bad_input

CHECKOUT = Path()
OUT = Path("out") / "baseline"


def baseline(
    ids: Ids = None,
    resume: Resume = False,
    jobs: Jobs = None,
    pages: Annotated[
        bool,
        typer.Option("--pages", help="Run nothing: write the pages from results/ and the cases' labels."),
    ] = False,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Run nothing: take over what `peers` and `stacks` left in out/.")
    ] = False,
) -> None:
    """Renew results/, and the tables and plots that are generated from it."""
    if adopt:
        _adopt()
    if pages or adopt:
        results = _relabelled(read_results(BASELINE))
        BASELINE.write_text(results_json(results), encoding="utf-8")
        write_docs(results, CHECKOUT)
        return
    chosen = load_cases(ids or (), shelves(CHECKOUT))
    for folder in (CHECKOUT, *(case.folder for case in chosen)):
        page_with(folder / "README.md", "")  # refuses a page without its markers now, not after the training
    for case in chosen:
        if left := left_to_fill(case.folder):
            raise InputError("\n  ".join([f"{case.id} is not finished. Left to fill in:", *left]))
    old = read_results(BASELINE) if BASELINE.exists() else None

    # Each renewed case's page quotes the command, so it does not list the others.
    command = f"nox -s baseline -- {ids[0] if len(ids) == 1 else 'ID...'}" if ids else "nox -s baseline"
    slots = jobs or default_jobs()
    request = Request(command, OUT, slots, DEFAULT_TIME_LIMIT, ADMISSION_SEEDS, attempts=True, resume=resume)
    # These need no training of their own, so their scores are never older than ours.
    log_readers = {name: load_tool(name) for name in tool_names() if evidence_of(name) == LOG}
    new, status = run_and_report(chosen, request, then=lambda results: with_tools(results, log_readers, OUT))

    results = renewed(old, new, case_folders(shelves(CHECKOUT)))
    if results.everything:
        BASELINE.parent.mkdir(exist_ok=True)
        BASELINE.write_text(results_json(results), encoding="utf-8")
        write_docs(results, CHECKOUT)
        print(f"Wrote {BASELINE} and the pages.")
    if left_out := [case.id for case in new.everything if not case.ran]:
        print(f"Not renewed: {', '.join(left_out)}")
    refused = any(case.admission and not case.admission.admitted for case in new.cases)
    raise typer.Exit(1 if refused else status)


def _relabelled(results: Results) -> Results:
    """With the labels that each case.toml has now, since they need no new run."""
    declared = load_cases([case.id for case in results.cases], shelves(CHECKOUT))
    labels = {case.id: labels_of(case) for case in declared}
    cases = [case.model_copy(update=labels[case.id]) for case in results.cases]
    return results.model_copy(update={"cases": cases})


def _adopt() -> None:
    files = [
        *OUT.parent.glob(f"{PEERS.name}/{BASELINE.name}"),
        *OUT.parent.glob(f"{STACKS.name}/*/{BASELINE.name}"),
    ]
    if not files:
        raise InputError("out/ holds no results of `nox -s peers` or `nox -s stacks`")
    ids = case_folders(shelves(CHECKOUT))
    for file in files:
        if file.parent.name == PEERS.name and {case.id for case in read_results(file).everything} != set(ids):
            raise InputError(f"{file} is not of the whole suite, so it cannot replace what is committed")
    for file in files:
        committed, new = BASELINE.parent / file.relative_to(OUT.parent), read_results(file)
        if committed.exists() and {case.id for case in new.everything} != set(ids):
            new = renewed(read_results(committed), new, ids)
        committed.parent.mkdir(parents=True, exist_ok=True)
        committed.write_text(results_json(new), encoding="utf-8")
        print(f"Wrote {committed}.")


def main() -> None:
    with exit_on_bad_input():
        typer.run(baseline)


if __name__ == "__main__":
    main()
