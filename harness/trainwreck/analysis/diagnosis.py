"""Reads a recording or a log, judges each of its runs, and sums up."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from trainwreck.analysis.alarms import with_alarms
from trainwreck.analysis.defaults import IGNORED, IGNORED_BY_PROJECT
from trainwreck.analysis.next_step import next_step
from trainwreck.analysis.strict_json import strict
from trainwreck.detectors import DETECTORS, EVERY_DETECTOR, known_detectors
from trainwreck.detectors.judge import Finding, Verdict, in_reading_order, judge, overall_verdict
from trainwreck.detectors.saved import SAVED
from trainwreck.errors import NoLog
from trainwreck.run.logs import LogOptions, read_logs
from trainwreck.run.model import LabelledRun, Run
from trainwreck.run.recording import is_recording
from trainwreck.run.saved.facts import WEIGHT_SUFFIXES

EXIT_STATUS = {"clean": 0, "findings": 1, "undecided": 3}
NO_TRAINING = "The recording holds no training run: the script ended before any training was seen."


@dataclass(frozen=True)
class RunVerdict:
    run: int
    label: str
    source: str  # "recording", "log" or "model"
    last_step: int
    ranks: int | None  # a log does not tell
    verdict: Verdict
    remarks: tuple[str, ...] = ()  # what had to be assumed or left out in reading a log


@dataclass(frozen=True)
class Unchecked:
    """A detector that gave no answer. `run` is None where there was no run to check."""

    detector: str
    run: int | None
    reason: str
    applicable: bool = True  # false where there was nothing to check, true where we could not see
    remedy: str | None = None  # how to let us see

    @property
    def is_ignored(self) -> bool:
        return self.reason in (IGNORED, IGNORED_BY_PROJECT)


@dataclass(frozen=True)
class Diagnosis:
    """What `trainwreck diagnose` reports. The attributes are named as the keys of its JSON."""

    verdict: Verdict
    runs: list[RunVerdict]
    findings: list[Finding]
    passed: list[str]
    not_checked: list[Unchecked]
    faults: list[str] = field(default_factory=list)  # bugs of our own, in a detector or in the recorder
    earlier_runs: int = 0  # of earlier jobs in the folder, which were not judged
    command: str | None = None  # the script and its arguments, as they were typed, where that is known

    def run(self, number: int) -> RunVerdict:
        return next(run for run in self.runs if run.run == number)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        keys = {key.name: getattr(self, key.name) for key in fields(self) if key.name != "command"}
        findings = [finding_json(one) | {"next": next_step(one, self.command)} for one in self.findings]
        return strict(keys | {"findings": findings})


def read_runs(path: str | PathLike[str], options: LogOptions | None = None) -> list[LabelledRun]:
    if path == "-" or not is_recording(Path(path)):
        return read_logs(fspath(path), options or LogOptions())
    from trainwreck.run.recording.reader import RecordingReader  # a log does without its validators

    runs = RecordingReader(Path(path)).read_labelled()
    return [replace(one, label=one.label or f"run {index}") for index, one in enumerate(runs)]


def read_all(path: str | PathLike[str], options: LogOptions | None = None) -> list[LabelledRun]:
    """The runs in a recording or a log, and then the saved models."""
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises on a bad name)
    if path == "-" or not (is_folder or Path(path).suffix in WEIGHT_SUFFIXES) or is_recording(Path(path)):
        return read_runs(path, options)
    from trainwreck.run.saved.folder import has_a_config, read_saved_models, read_without_weights

    models = read_saved_models(Path(path))
    try:
        runs = read_runs(path, options) if is_folder else []
        lacks_weights = not models and is_folder and has_a_config(Path(path))
        return [*runs, *models, *[read_without_weights(Path(path), may_be_logs_alone=True)] * lacks_weights]
    except NoLog:
        if not models and not has_a_config(Path(path)):
            raise
        return models or [read_without_weights(Path(path))]


def numbered(runs: Sequence[LabelledRun]) -> dict[int, LabelledRun]:
    return {index if one.number is None else one.number: one for index, one in enumerate(runs)}


def diagnose_runs(runs: Sequence[LabelledRun], *, ignore: Iterable[str] = ()) -> Diagnosis:
    """`ignore` names detectors, or maps them to the reasons that `Defaults.ignored` gives."""
    ignored = ignore if isinstance(ignore, Mapping) else dict.fromkeys(known_detectors(ignore), IGNORED)
    if not runs:
        return Diagnosis("undecided", [], [], [], [Unchecked(d.name, None, NO_TRAINING) for d in DETECTORS])
    judgements, verdicts, not_checked = [], [], []
    for number, one in numbered(runs).items():
        run = one.run
        asked = [detector for detector in (SAVED if run.saved else DETECTORS) if detector.name not in ignored]
        judgement = with_alarms(judge(run, number, asked), one.alarms, number, asked)
        judgements.append(judgement)
        extent = source_of(run), run.last_step, len(run.ranks) or None
        verdicts.append(RunVerdict(number, one.label, *extent, judgement.verdict, one.remarks))
        not_checked += [
            Unchecked(
                name, number, reason, name not in judgement.not_applicable, judgement.remedies.get(name)
            )
            for name, reason in {**ignored, **judgement.not_checked}.items()
        ]
    findings = in_reading_order(finding for judgement in judgements for finding in judgement.findings)
    cleared = {name for judgement in judgements for name in judgement.passed}
    cleared -= {finding.detector for finding in findings}
    return Diagnosis(
        verdict=overall_verdict(judgements),
        runs=verdicts,
        findings=list(findings),
        passed=[detector.name for detector in EVERY_DETECTOR if detector.name in cleared],
        not_checked=not_checked,
        faults=list(dict.fromkeys(fault for judgement in judgements for fault in judgement.faults)),
        command=_command_of(runs),
    )


def _command_of(runs: Sequence[LabelledRun]) -> str | None:
    """As far as a recording knows it."""
    scripts = {one.script for one in runs if one.run.last_step}
    if len(scripts) != 1 or (script := scripts.pop()) is None:
        return None
    is_launched = any(len(one.run.ranks) > 1 for one in runs)
    lacking = ["launcher"] * is_launched + ["arguments"] * any(one.has_arguments for one in runs)
    return shlex.quote(script) + (f"  # with its {' and '.join(lacking)}" if lacking else "")


def finding_json(finding: Finding) -> dict[str, Any]:
    at = finding.location
    place = at and {"file": at.file, "line": at.line}
    return strict(vars(finding) | {"location": place, "is_only_the_call": at and at.is_only_the_call})


def source_of(run: Run) -> str:
    return "recording" if run.ranks else "model" if run.saved else "log"
