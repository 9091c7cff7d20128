"""The totals of the README and of the results page. Each case counts on a stack where it reproduces."""

from collections.abc import Mapping, Sequence

from trainwreck.bench.report import wording
from trainwreck.bench.results import OUR_TOOL, CaseResult, Results
from trainwreck.bench.scoring import ADMISSION_SEEDS, totals
from trainwreck.report.text import counted

Stacks = Mapping[str, Results]  # oldest first


def headline_rows(results: Results, stacks: Stacks) -> list[list[str]]:
    """Their number does not grow with the suite. A case that bit nowhere counts as not caught."""
    bitten = [_where_it_bites(case, stacks) for case in results.cases]
    scored, count = [found[0] for found in bitten if found], len(results.cases)
    rows = _first_try_rows(results.cases)
    rows.append([f"Cases admitted on {ADMISSION_SEEDS} seeds", _admitted(results, stacks)])
    if ours := totals(scored).get(OUR_TOOL):
        rows += [["Caught", f"{ours.caught} of {count}"], ["Cause named", f"{ours.cause_named} of {count}"]]
        if stacks:
            always = sum(all(case.tools[OUR_TOOL].cause_named for case in found) for found in bitten if found)
            rows.append(["Cause named on every stack where it reproduces", f"{always} of {count}"])
        delay = wording.NOT_MEASURED if ours.median_delay is None else wording.steps(ours.median_delay)
        rows.append(["Median delay", delay])
    if pinned := results.tools.get(OUR_TOOL):
        healthy = f"False alarms on `fixed` arms and {counted(len(results.controls), 'healthy control')}"
        rows.append([healthy, f"{pinned.false_alarms} in {counted(pinned.clean_runs, 'run')}"])
    if gone := [case for case in results.cases if case.is_gone]:
        behaved = sum(case.behaved for case in gone)
        rows.append(
            ["Bugs that upstream fixed: scored on older releases, gone today", f"{behaved} of {len(gone)}"]
        )
    return rows


def place_table(results: Results, stacks: Stacks) -> tuple[list[str], list[list[str]]]:
    """A case that bit nowhere counts as not caught."""
    scored = {case.id: found[0] for case in results.cases if (found := _where_it_bites(case, stacks))}
    return wording.place_table(results.cases, scored)


def suite_size_sentence(results: Results, stacks: Stacks) -> str:
    return (
        f"Suite {results.suite} has {counted(len(results.cases), 'case')} and "
        f"{counted(len(results.controls), 'healthy control')}. Cases that fail, and whose fix works, on "
        f"{ADMISSION_SEEDS} seeds of {ADMISSION_SEEDS}: {_admitted(results, stacks)}."
    )


def first_try_sentence(results: Results) -> str:
    tries = [case.first_try.result for case in results.cases if case.first_try]
    if not tries:
        return "No case has a first try."
    return (
        f"**On the first try, our detectors named the cause of {tries.count('named')} of {len(tries)} cases, and "
        f"caught {len(tries) - tries.count('missed')}.** Each was scored once, before any detector was changed for it, "
        "so expect that on a fault that they have never met."
    )


def bias_sentence(results: Results) -> str:
    tries = [case.first_try for case in results.cases if case.first_try]
    if not tries:
        return wording.BIAS
    return (
        f"The first try is the score to go by: {counted(len(tries), 'case')}, each scored once, before any detector "
        "was changed for it. The other rows include the cases and controls that the detectors were developed on, "
        "and count a bug that upstream has fixed on a release that still has it."
    )


def _admitted(results: Results, stacks: Stacks) -> str:
    scored = [found[0] for case in results.cases if (found := _where_it_bites(case, stacks))]
    admitted = [case for case in scored if case.admission and case.admission.admitted]
    simulated = sum(case.fidelity == "simulated" for case in admitted)
    return f"{len(admitted)} of {len(results.cases)} ({simulated} simulated)"


def _where_it_bites(case: CaseResult, stacks: Stacks) -> list[CaseResult]:
    """Its results on the pinned releases first, then on each stack from the newest."""
    elsewhere = [
        other for name in reversed(list(stacks)) for other in stacks[name].cases if other.id == case.id
    ]
    return [found for found in (case, *elsewhere) if found.bites]


def _first_try_rows(cases: Sequence[CaseResult]) -> list[list[str]]:
    tries = [case.first_try.result for case in cases if case.first_try]
    if not tries:
        return []
    return [
        ["**Cause named on the first try**", f"**{tries.count('named')} of {len(tries)}**"],
        ["**Caught on the first try**", f"**{len(tries) - tries.count('missed')} of {len(tries)}**"],
    ]
