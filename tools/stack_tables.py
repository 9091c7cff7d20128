"""The tables that set the stacks of libraries side by side."""

from collections.abc import Mapping

from trainwreck.bench.case import BROKEN
from trainwreck.bench.report import wording
from trainwreck.bench.results import OUR_TOOL, CaseResult, Results

_LIBRARIES = ("transformers", "trl", "peft", "accelerate", "datasets", "torch")


def stack_versions(stacks: Mapping[str, Results]) -> tuple[list[str], list[list[str]]]:
    rows = [
        [name, *(results.environment.versions.get(library, "") for library in _LIBRARIES)]
        for name, results in stacks.items()
    ]
    return ["Stack", *_LIBRARIES], rows


def stack_matrix(stacks: Mapping[str, Results]) -> tuple[list[str], list[list[str]]]:
    """Headings, and a row for each case and control that starts with its id."""
    by_id = [{case.id: case for case in results.everything} for results in stacks.values()]
    is_control = {name: case.is_control for cases in by_id for name, case in cases.items()}
    ids = sorted(is_control, key=lambda name: (is_control[name], name))
    rows = [
        [name, *(verdict(cases[name]) if name in cases else "not run" for cases in by_id)] for name in ids
    ]
    return ["Case", *stacks], rows


def stack_outcomes(stacks: Mapping[str, Results], case_id: str) -> tuple[list[str], list[list[str]]]:
    """One case's `broken` and `fixed` on each stack."""
    rows = [
        [
            f"{name}: transformers {results.environment.versions.get('transformers')}",
            verdict(case),
            *(
                wording.summary([run.outcome for run in case.finished(arm)])
                for arm in (BROKEN, case.healthy_arm)
            ),
            wording.admitted_cell(case),
        ]
        for name, results in stacks.items()
        for case in results.cases
        if case.id == case_id
    ]
    return ["Stack", "Verdict", "`broken`", "`fixed`", "Admitted"], rows


def verdict(case: CaseResult) -> str:
    if not case.ran or not case.has_fault:
        word = wording.status_word(case)
    elif case.as_declared(case.healthy_arm) < case.seeds:
        word = "the fix fails"
    elif case.as_declared(BROKEN) < case.seeds:
        word = "does not reproduce"
    else:
        score = case.tools[OUR_TOOL]
        word = f"reproduces; {'missed' if not score.caught else 'cause named' if score.cause_named else 'caught'}"
    return f"{word}; false alarm" if case.false_alarms() else word
