"""Keeps a finding that was printed during a run in its diagnosis, where later steps have hidden its evidence."""

from collections.abc import Sequence
from dataclasses import replace

from trainwreck.analysis.strict_json import strict
from trainwreck.detectors.base import Detector, Location
from trainwreck.detectors.judge import Finding, Judgement, in_reading_order
from trainwreck.run.model import Alarm


def as_alarm(finding: Finding, said_at: int) -> Alarm:
    at = finding.location
    return Alarm(
        said_at=said_at,
        detector=finding.detector,
        severity="error" if finding.severity == "error" else "warning",
        message=finding.message,
        fix=finding.fix,
        step=finding.step,
        rank=finding.rank,
        evidence=strict(finding.evidence),
        location=(at.file, at.line) if at else None,
        setting=finding.setting,
        source=at.text if at else None,
        is_only_the_call=bool(at and at.is_only_the_call),
    )


def with_alarms(
    judgement: Judgement, alarms: Sequence[Alarm], index: int, detectors: Sequence[Detector]
) -> Judgement:
    """What was printed stands. A detector's alarm about the whole run takes its place, and a note does not."""
    spoke = {finding.detector for finding in judgement.findings if finding.is_alarm}
    silent = {detector.name: detector for detector in detectors if detector.name not in spoke}
    kept = [_finding(one, silent.pop(one.detector), index) for one in alarms if one.detector in silent]
    if not kept:
        return judgement
    standing = {finding.detector for finding in kept}
    others = [finding for finding in judgement.findings if finding.detector not in standing]
    return replace(
        judgement,
        findings=in_reading_order([*others, *kept]),
        passed=tuple(name for name in judgement.passed if name not in standing),
        not_checked={name: why for name, why in judgement.not_checked.items() if name not in standing},
        verdict="findings",
    )


def _finding(alarm: Alarm, detector: Detector, index: int) -> Finding:
    return Finding(
        detector.name,
        detector.kind,
        detector.family,
        alarm.severity,
        run=index,
        step=alarm.step,
        rank=alarm.rank,
        message=f"{alarm.message}\nThis was reported during the run, after step {alarm.said_at:,}.",
        evidence=alarm.evidence,
        fix=alarm.fix,
        location=Location(*alarm.location, alarm.source, alarm.is_only_the_call) if alarm.location else None,
        setting=alarm.setting,
    )
