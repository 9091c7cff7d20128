"""Reads the folders that a case's jobs left, and scores them. It trains nothing."""

import math
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from trainwreck.analysis.diagnosis import finding_json
from trainwreck.bench.case import BROKEN, Case, complaints
from trainwreck.bench.job import (
    Job,
    Receipt,
    anonymous,
    explained,
    last_line,
    log_tail,
    read_models,
    read_receipt,
)
from trainwreck.bench.our_tool import CHECK, WATCH, Opinion, examine, together
from trainwreck.bench.plan import Plan, Request
from trainwreck.bench.results import OUR_TOOL, ArmSummary, CaseResult, Curve, Failure, RunResult, ToolScore
from trainwreck.bench.scoring import ADMISSION_SEEDS, admission, score_case, surprises
from trainwreck.bench.sources import revision
from trainwreck.detectors.judge import Finding

DETAILED_SEED = 0  # the only one whose curves and evidence go into the results
CURVE_POINTS = 120
# What case.toml says of a case, which changes no run and no score.
_LABELS = (
    "title",
    "family",
    "fidelity",
    "cause_status",
    "harm",
    "lies_in",
    "reported",
    "first_try",
    "source",
)
# What the Hub's client and transformers say of a file that is neither cached nor in reach.
_DOWNLOAD_FAILED = re.compile(
    "LocalEntryNotFoundError|OfflineModeIsEnabled|HfHubHTTPError|GatedRepoError|couldn't connect to"
    "|does not appear to have a file named"
)


class _OutcomeFile(BaseModel):
    outcome: FiniteFloat | None
    figures: dict[str, FiniteFloat | None] = {}
    curves: dict[str, list[tuple[int, FiniteFloat | None]]] = {}


def collect_case(plan: Plan, request: Request) -> CaseResult:
    result, preparation = _blank(plan.case, request.attempts), plan.preparation
    if plan.skipped:
        result.reason = plan.skipped
        return result
    if error := _receipt(preparation).error:
        _note_unprepared(result, preparation, error, request.out)
        return result

    result.models, opinions = read_models(preparation) or {}, {}
    for job in plan.arms:
        run, opinions[job] = _collect_run(plan.case, job)
        result.runs.append(run)
        if run.error:
            result.failures.append(_failure(job, request.out))
    result.tools = {OUR_TOOL: _our_score(result, opinions)}
    if errors := [run.error for run in result.runs if run.error]:
        others = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        result.status, result.reason = "error", f"{result.failures[0].job}{others}: {errors[0]}"
        return result
    result.reason = surprises(result)
    result.status = (
        "not-reproduced" if result.reason else "fixed-upstream" if result.is_gone else "reproduced"
    )
    every_arm_ran = len(result.arms) == len(plan.case.declared.arms)
    if every_arm_ran and result.seeds >= ADMISSION_SEEDS and result.has_fault:
        result.admission = admission(result)
    return result


def thinned(curve: Curve) -> Curve:
    """About CURVE_POINTS points. Each stretch keeps its extremes, so that no spike or NaN is lost."""
    if len(curve) <= CURVE_POINTS:
        return curve
    stretch = math.ceil(2 * len(curve) / CURVE_POINTS)
    kept = {curve[0], curve[-1]}
    for start in range(0, len(curve), stretch):
        points = curve[start : start + stretch]
        finite = sorted((value, step) for step, value in points if value is not None)
        kept |= {(step, value) for value, step in finite[:1] + finite[-1:]}
        kept |= set([point for point in points if point[1] is None][:1])
    return sorted(kept, key=lambda point: point[0])


def labels_of(case: Case) -> dict[str, Any]:
    return {name: value for name, value in case.declared if name in _LABELS}


def _blank(case: Case, attempts: bool) -> CaseResult:
    declared = case.declared
    return CaseResult(
        id=case.id,
        revision=revision(case),
        revision_covers="code",
        status="skipped",
        **labels_of(case),
        measure=declared.outcome.measure,
        bound=case.bound,
        causes=case.fault.causes if case.fault else [],
        bites_on=case.bites_on,
        arms={
            arm: ArmSummary(
                about=declared.arms[arm].about, should_meet_bound=case.is_gone or case.should_meet_bound(arm)
            )
            for arm in case.arms(attempts)
        },
        tools={OUR_TOOL: ToolScore.blank("not-applicable")},
        runs=[],
    )


def _note_unprepared(result: CaseResult, job: Job, error: str, out: Path) -> None:
    result.failures = [failure := _failure(job, out)]
    if job.downloads and (read_models(job) is None or _DOWNLOAD_FAILED.search(failure.log_tail)):
        result.reason = f"cannot download its model: {last_line(job.folder, job.script) or error}"
    else:
        result.status, result.reason = "error", f"{job.name}: {explained(job.folder, error, job.script)}"


def _collect_run(case: Case, job: Job) -> tuple[RunResult, dict[str, Opinion]]:
    """With the opinion of each command, of which a run that failed has none."""
    receipt = _receipt(job)
    common: dict[str, Any] = {"arm": job.arm, "seed": job.seed, "bound": case.bound}
    common |= {"seconds": receipt.seconds, "cpu_seconds": receipt.cpu_seconds}

    def failed(error: str) -> tuple[RunResult, dict[str, Opinion]]:
        return RunResult(**common, outcome=None, met=None, findings=[], error=error), {}

    if receipt.error:
        return failed(explained(job.folder, receipt.error, job.script))
    try:
        written = _OutcomeFile.model_validate_json(job.outcome.read_bytes())
    except OSError:
        return failed("the script wrote no outcome.json")
    except ValidationError as error:
        return failed(f"outcome.json is faulty: {complaints(error)}")

    fault_step = None
    if case.fault and job.arm == BROKEN and not case.is_gone:
        fault_step = int(written.figures.get("fault_step") or case.fault.begins)
    try:
        opinions = examine(job, fault_step)
    except Exception as error:  # a fault in one detector should not cost the other cases their report
        return failed(anonymous(f"judging its recording failed: {type(error).__name__}: {error}", job.folder))
    opinion = together(opinions)
    findings = [finding_json(finding) | _found_by(finding, opinions) for finding in opinion.findings]
    detailed = job.seed == DETAILED_SEED
    result = RunResult(
        **common,
        outcome=written.outcome,
        met=case.bound.is_met_by(written.outcome),
        findings=[{k: v for k, v in finding.items() if detailed or k != "evidence"} for finding in findings],
        verdict=opinion.verdict,
        fault_step=fault_step,
        figures=written.figures,
        curves={name: thinned(curve) for name, curve in written.curves.items() if detailed},
    )
    return result, opinions


def _found_by(finding: Finding, opinions: dict[str, Opinion]) -> dict[str, list[str]]:
    kinds = {command: {alarm.kind for alarm in opinion.alarms} for command, opinion in opinions.items()}
    commands = sorted(command for command in kinds if finding.detector in kinds[command])
    return {"found_by": commands} if finding.is_alarm else {}


def _our_score(case: CaseResult, opinions: dict[Job, dict[str, Opinion]]) -> ToolScore:
    if not all(of for job, of in opinions.items() if job.is_checked):
        return ToolScore.blank("error")
    judged = {(str(job.arm), job.seed): of for job, of in opinions.items() if of}
    score = score_case(case, {run: together(of).alarms for run, of in judged.items()})
    for command in (CHECK, WATCH) if score.caught else ():
        own = score_case(
            case, {run: of[command].alarms if command in of else () for run, of in judged.items()}
        )
        if own.cause_named if score.cause_named else own.caught:
            score.found_by.append(command)
    return score


def _receipt(job: Job) -> Receipt:
    return read_receipt(job.folder) or Receipt("", 0.0, 0.0, "its folder is gone")


def _failure(job: Job, out: Path) -> Failure:
    return Failure(
        job=job.name, log=str(job.log.relative_to(out.absolute())), log_tail=log_tail(job.folder, job.script)
    )
