"""Our own detectors as a tool under test: what they make of a kept recording, and how soon."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainwreck.bench.scoring import Alarm
from trainwreck.detectors import DETECTORS
from trainwreck.detectors.base import Detector
from trainwreck.detectors.judge import Finding, Verdict, in_reading_order, judge, overall_verdict
from trainwreck.run.model import Run
from trainwreck.run.recording import read_recording


@dataclass(frozen=True)
class Opinion:
    verdict: Verdict
    findings: tuple[Finding, ...]
    alarms: tuple[Alarm, ...]


def examine(recording: Path, fault_step: int | None) -> Opinion:
    """Delays are measured where the step at which the fault begins is given."""
    saw_training = any(recording.iterdir())
    return opinion_of(read_recording(recording) if saw_training else [], fault_step)


def opinion_of(
    runs: Sequence[Run], fault_step: int | None, detectors: Sequence[Detector] = DETECTORS
) -> Opinion:
    judgements = [judge(run, index, detectors) for index, run in enumerate(runs)]
    damaged = [f"Damaged lines: {', '.join(run.damaged)}." for run in runs if run.damaged]
    if faults := [*damaged, *(fault for judgement in judgements for fault in judgement.faults)]:
        raise RuntimeError(" ".join(faults))
    findings = in_reading_order(finding for judgement in judgements for finding in judgement.findings)
    by_name = {detector.name: detector for detector in detectors}
    alarms = tuple(
        Alarm(
            kind=finding.detector,
            cause=finding.detector if finding.kind == "cause" else None,
            delay=None
            if fault_step is None
            else _delay(runs[finding.run], by_name[finding.detector], fault_step),
        )
        for finding in findings
        if finding.is_alarm
    )
    return Opinion(overall_verdict(judgements), findings, alarms)


def _delay(run: Run, detector: Detector, fault_step: int) -> int:
    """Replays the run step by step: the step that a finding names is often earlier than it could be known."""
    for step in range(fault_step, run.last_step):
        if judge(run.until(step), detectors=[detector]).verdict == "findings":
            return step - fault_step
    return max(run.last_step - fault_step, 0)
