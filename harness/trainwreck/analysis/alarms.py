"""Keeps a finding that was printed during a run in its diagnosis, where later steps have hidden its evidence."""

from collections.abc import Sequence
from dataclasses import replace

from trainwreck.analysis.strict_json import strict
from trainwreck.detectors.base import Detector, Location
from trainwreck.detectors.judge import Finding, Judgement, in_reading_order
from trainwreck.run.model import Alarm


def as_alarm(finding: Finding, said_at: int) -> Alarm:
    return Alarm(
        said_at=said_at,
        detector=finding.detector,
        severity="error" if finding.severity == "error" else "warning",
        message=finding.message,
        fix=finding.fix,
        step=finding.step,
        rank=finding.rank,
        evidence=strict(dict(finding.evidence)),
        location=(finding.location.file, finding.location.line) if finding.location else None,
        setting=finding.setting,
        source=finding.location.text if finding.location else None,
    )


def with_alarms(
    judgement: Judgement, alarms: Sequence[Alarm], index: int, detectors: Sequence[Detector]
) -> Judgement:
    """What a detector says of the whole run comes before what it said of a part."""
    spoke = {finding.detector for finding in judgement.findings}
    silent = {detector.name: detector for detector in detectors if detector.name not in spoke}
    kept = [_finding(one, silent.pop(one.detector), index) for one in alarms if one.detector in silent]
    if not kept:
        return judgement
    standing = {finding.detector for finding in kept if finding.is_alarm}
    return replace(
        judgement,
        findings=in_reading_order([*judgement.findings, *kept]),
        passed=tuple(name for name in judgement.passed if name not in standing),
        not_checked={name: why for name, why in judgement.not_checked.items() if name not in standing},
        verdict="findings" if standing else judgement.verdict,
    )


def _finding(alarm: Alarm, detector: Detector, index: int) -> Finding:
    """A cause was measured, and stands. A symptom is the shape of a curve, which the whole curve shows better."""
    stands = detector.kind == "cause"
    when = f"This was reported during the run, after step {alarm.said_at:,}."
    return Finding(
        detector.name,
        detector.kind,
        detector.family,
        alarm.severity if stands else "note",
        run=index,
        step=alarm.step,
        rank=alarm.rank,
        message=f"{alarm.message}\n{when}" + ("" if stands else " The run as a whole does not show it."),
        evidence=alarm.evidence,
        fix=alarm.fix if stands else "",
        location=Location(*alarm.location, alarm.source) if alarm.location else None,
        setting=alarm.setting,
    )
