"""Judges a trial: its runs, as `diagnose` would, and also how the script ended and how far it got."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace

from trainwreck.analysis.diagnosis import Diagnosis, Unchecked, diagnose_runs
from trainwreck.detectors import unfinished
from trainwreck.detectors.judge import Finding, in_reading_order
from trainwreck.report.text import counted
from trainwreck.run.measurements.dataset import DatasetCounts
from trainwreck.sandbox.run import Trial

FEWEST_STEPS = 3  # the weights, the gradient and the learning rate are first compared over these
FEWEST_UNASKED = 5  # of a script that ends by itself, before the steps that were asked for
TOO_FEW_STEPS = "check:steps"
UNFINISHED = unfinished.check.name


@dataclass(frozen=True)
class Outcome:
    diagnosis: Diagnosis
    shortfall: str | None  # why the steps do not suffice for `clean`
    early_failure: str | None  # how the script ended, if it failed with nothing to judge


def judge_trial(trial: Trial, steps: int, ignore: Iterable[str] = ()) -> Outcome:
    diagnosis = diagnose_runs(trial.labelled, ignore=ignore)
    taken = max((len(run.curve("loss")) for run in trial.runs), default=0)
    early_failure = None
    if trial.status:
        if not taken and diagnosis.verdict != "findings":
            early_failure = (
                f"the script ended {_how(trial.status)} before its first step, so nothing was checked"
            )
        diagnosis = _with_failure(diagnosis, _failure(trial, trial.status, taken))
    shortfall = _shortfall(trial, steps, taken)
    if shortfall:
        diagnosis = replace(
            diagnosis,
            verdict="undecided" if diagnosis.verdict == "clean" else diagnosis.verdict,
            runs=[
                replace(run, verdict="undecided") if run.verdict == "clean" else run for run in diagnosis.runs
            ],
            not_checked=[Unchecked(TOO_FEW_STEPS, None, shortfall), *diagnosis.not_checked],
        )
    return Outcome(diagnosis, shortfall, early_failure)


def rows_left_out(trial: Trial) -> str | None:
    """A sentence, where the counts over the training set are not of all its rows."""
    counts = [one for run in trial.runs for one in run.events_of(DatasetCounts)]
    if not counts or counts[-1].scope == "all":
        return None
    if counts[-1].scope == "sampled":
        return (
            f"The training set is large, so a random sample of {counted(counts[-1].rows, 'row')} was checked."
        )
    return (
        "The training set is a stream, or cannot be read apart from the run, "
        f"so only a sample was checked: {counted(counts[-1].rows, 'sequence')} that were fed."
    )


def _shortfall(trial: Trial, steps: int, taken: int) -> str | None:
    if trial.cut:
        return (
            f"The script was stopped after {counted(taken, 'step')}. {trial.cut.reason}. {trial.cut.remedy}"
        )
    if taken >= max(FEWEST_STEPS, min(steps, FEWEST_UNASKED)) or trial.status:
        return None
    if not taken:
        return (
            "No training was seen, so there were too few steps to judge. If the script trains on other nodes, they "
            "must share your home folder and get PYTHONPATH."
        )
    remedy = f"Use --steps {FEWEST_STEPS} or more." if taken >= steps else "Let the script train for longer."
    return f"Too few steps to judge: only {taken}. {remedy}"


def _failure(trial: Trial, status: int, taken: int) -> Finding:
    when = f"after {counted(taken, 'step')}" if taken else "before its first step"
    message = f"The script ended {_how(status)}, {when}."
    fix = "Read the script's own error, above."
    if trial.braked:
        message += (
            "\ncheck had just raised SystemExit in it, so what failed is the code that runs as it ends."
        )
        fix += " If that code needs the whole run, or treats SystemExit as an error, the training itself may be sound."
    elif trial.held:
        fix += f" It may have needed an answer, and check held back {trial.held[-1]}: see --allow-host."
    elif trial.protection == "redirect":
        fix += " If it is a denied write or a missing new file, check's protection may be the cause: see docs/check.md."
    return Finding(
        UNFINISHED,
        unfinished.check.kind,
        unfinished.check.family,
        "warning" if trial.braked else "error",
        run=max(len(trial.runs) - 1, 0),
        step=trial.runs[-1].last_step or None if trial.runs else None,
        rank=None,
        message=message,
        evidence={"status": status},
        fix=fix,
    )


def _with_failure(diagnosis: Diagnosis, failure: Finding) -> Diagnosis:
    """It is reported even where `unfinished` is ignored, unless the recording has already told of it."""
    if any(finding.detector == UNFINISHED and finding.is_alarm for finding in diagnosis.findings):
        return diagnosis
    return replace(
        diagnosis,
        verdict="findings",
        runs=[replace(run, verdict="findings") if run.run == failure.run else run for run in diagnosis.runs],
        findings=list(in_reading_order([*diagnosis.findings, failure])),
        passed=[name for name in diagnosis.passed if name != UNFINISHED],
        not_checked=[entry for entry in diagnosis.not_checked if entry.detector != UNFINISHED],
    )


def _how(status: int) -> str:
    if status > 0:
        return f"with status {status}"
    return f"by signal {-status} ({signal.strsignal(-status)})"
