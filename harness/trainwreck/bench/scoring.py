"""The one rule that scores every tool, and the rule that admits a case."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from trainwreck.bench.case import BROKEN, FIXED
from trainwreck.bench.results import (
    GENERATOR,
    Admission,
    CaseResult,
    Environment,
    Results,
    ToolScore,
    ToolTotals,
)

ADMISSION_SEEDS = 5


@dataclass(frozen=True)
class Alarm:
    """A warning or error from any tool. Notes are no alarms."""

    kind: str
    cause: str | None  # the cause that it names, as case.toml spells it
    delay: int | None = None  # measured on `broken` only


def score_case(case: CaseResult, alarms: Mapping[tuple[str, int], Sequence[Alarm]]) -> ToolScore:
    """`alarms` are a tool's, by arm and seed, in the order in which it gives them.

    Only a run that failed can be caught, and only one that met its bound can get a false alarm. That takes in
    `broken`, where the case does not bite at all.
    """
    score = ToolScore.blank("ran")
    clean = [alarms[key] for run in case.clean_runs() if (key := (run.arm, run.seed)) in alarms]
    score.clean_runs, score.false_alarms = len(clean), sum(map(bool, clean))
    catches, first_causes = [], []
    for run in case.finished(BROKEN) if case.has_fault else ():
        broken, fixed = alarms.get((BROKEN, run.seed)), alarms.get((FIXED, run.seed))
        if not run.met and broken is not None and fixed is not None:
            catches.append([alarm for alarm in broken if alarm.kind not in {other.kind for other in fixed}])
            first_causes.append(next((alarm.cause for alarm in broken if alarm.cause), None))
    if catches:
        score.caught, score.cause_named = all(catches), all(cause in case.causes for cause in first_causes)
        delays = [[alarm.delay for alarm in found if alarm.delay is not None] for found in catches]
        score.delay = median(map(min, delays)) if all(delays) else None
    return score


def assembled(environment: Environment, scored: Sequence[CaseResult]) -> Results:
    """The results of cases and controls, with their totals and the version of the set."""
    cases = [case for case in scored if not case.is_control]
    controls = [case for case in scored if case.is_control]
    contents = repr(sorted((case.id, case.revision) for case in scored)).encode()
    return Results(
        format=1,
        generator=GENERATOR,
        suite=f"{len(cases)}.{len(controls)}-{hashlib.sha256(contents).hexdigest()[:8]}",
        environment=environment,
        tools=totals([case for case in scored if case.bites], [case for case in scored if not case.bites]),
        cases=cases,
        controls=controls,
    )


def totals(cases: Iterable[CaseResult], controls: Iterable[CaseResult] = ()) -> dict[str, ToolTotals]:
    """A tool's `cases` are those that it ran on. `controls` add only to clean runs and false alarms."""
    cases, controls = list(cases), list(controls)
    summed = {}
    for tool in dict.fromkeys(tool for case in (*cases, *controls) for tool in case.tools):
        on_cases = _scores(tool, cases)
        on_all = on_cases + _scores(tool, controls)
        delays = [score.delay for score in on_cases if score.delay is not None]
        summed[tool] = ToolTotals(
            cases=len(on_cases),
            caught=sum(bool(score.caught) for score in on_cases),
            cause_named=sum(bool(score.cause_named) for score in on_cases),
            clean_runs=sum(score.clean_runs for score in on_all),
            false_alarms=sum(score.false_alarms for score in on_all),
            median_delay=median(delays) if delays else None,
        )
    return summed


def surprises(case: CaseResult) -> str | None:
    """Each arm that ended on the wrong side of the bound, in words."""
    found = []
    for name, arm in case.arms.items():
        runs = case.finished(name)
        if wrong := len(runs) - case.as_declared(name):
            did = "missed" if arm.should_meet_bound else "met"
            found.append(f"`{name}` {did} the bound ({case.bound}) on {wrong} of {len(runs)} seeds")
    return "; ".join(found) or None


def admission(case: CaseResult) -> Admission:
    """For a case whose every arm has finished on ADMISSION_SEEDS seeds or more."""
    reason = surprises(case)
    broken, fixed = case.outcomes(BROKEN), case.outcomes(FIXED)
    if min(len(broken), len(fixed)) < case.seeds:
        return Admission(admitted=False, gap=None, spread=None, reason=reason or "an outcome is not finite")
    lower, upper = (fixed, broken) if case.bound.at_least is None else (broken, fixed)
    gap = min(upper) - max(lower)
    spread = max(max(outcomes) - min(outcomes) for outcomes in (broken, fixed))
    if gap <= spread:
        reason = reason or "the gap between `broken` and `fixed` is no wider than the spread within them"
    return Admission(admitted=reason is None, gap=_rounded(gap), spread=_rounded(spread), reason=reason)


def _scores(tool: str, cases: Sequence[CaseResult]) -> list[ToolScore]:
    return [case.tools[tool] for case in cases if tool in case.tools and case.tools[tool].status == "ran"]


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
