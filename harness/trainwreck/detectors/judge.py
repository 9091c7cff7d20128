"""Puts a run to the detectors, and sums up what they say."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from trainwreck.detectors import DETECTORS
from trainwreck.detectors.base import (
    Detector,
    Family,
    Fault,
    Kind,
    Location,
    NotApplicable,
    NotChecked,
    Severity,
)
from trainwreck.detectors.context import in_context
from trainwreck.detectors.needs import REPORT_IT, UNFOLLOWED, apply, blind_spot
from trainwreck.detectors.story import as_one_story
from trainwreck.run.model import Run

Verdict = Literal["findings", "clean", "undecided"]
STRICT = "TRAINWRECK_STRICT"  # set to 1, a fault in a detector or in the recorder is raised
_URGENCY = {"error": 0, "warning": 1, "note": 2}


@dataclass(frozen=True)
class Finding:
    detector: str
    kind: Kind
    family: Family | None
    severity: Severity
    run: int
    step: int | None
    rank: int | None
    message: str
    evidence: Mapping[str, Any]
    fix: str
    location: Location | None = None
    setting: str | None = None

    @property
    def is_alarm(self) -> bool:
        return self.severity != "note"


@dataclass(frozen=True)
class Judgement:
    """What the detectors made of one run."""

    findings: tuple[Finding, ...]
    passed: tuple[str, ...]
    not_checked: Mapping[str, str]  # detector -> why
    verdict: Verdict
    not_applicable: frozenset[str] = frozenset()  # those of `not_checked` that had nothing to check
    remedies: Mapping[str, str] = field(default_factory=dict)  # how to let some of the others see
    faults: tuple[str, ...] = ()  # of our own, in a detector or in the recorder
    whole: bool = True  # the run was followed, and all that was recorded could be read and judged


def judge(run: Run, index: int = 0, detectors: Sequence[Detector] = DETECTORS) -> Judgement:
    findings, passed = [], []
    faults_found: dict[Detector, Fault] = {}
    lacks: dict[str, NotChecked] = {}
    strict = os.environ.get(STRICT) == "1"
    faults = [f"Recording {part}: {run.blind_spots[part]}." for part in sorted(run.failed_parts)]
    if faults and strict:
        raise RuntimeError(" ".join(faults))
    for detector in detectors:
        try:
            fault = apply(detector, run)
        except NotChecked as lack:
            lacks[detector.name] = lack
        except Exception as error:  # one detector's bug must not hide what the others find
            if strict:
                raise
            faults.append(f"The detector {detector.name} failed with {error!r:.200}.")
            lacks[detector.name] = NotChecked(faults[-1], REPORT_IT)
        else:
            if fault is None:
                passed.append(detector.name)
            else:
                faults_found[detector] = in_context(fault, detector, run)
    not_applicable = frozenset(name for name, lack in lacks.items() if isinstance(lack, NotApplicable))
    for detector, fault in as_one_story(faults_found, {*passed, *not_applicable}, run).items():
        fields = {name: value for name, value in vars(fault).items() if name != "at"}
        fields["family"] = fault.family or detector.family
        findings.append(Finding(detector.name, detector.kind, run=index, **fields))
    lacks |= {f"recorder:{part}": blind_spot(run, part) for part in run.blind_spots}
    whole = not faults and _is_whole(run)
    verdict: Verdict = "clean" if passed and whole and _shows_enough(run) else "undecided"
    return Judgement(
        findings=in_reading_order(findings),
        passed=tuple(passed),
        not_checked={name: str(lack) for name, lack in lacks.items()},
        verdict="findings" if any(finding.is_alarm for finding in findings) else verdict,
        not_applicable=not_applicable,
        remedies={name: lack.remedy for name, lack in lacks.items() if lack.remedy},
        faults=tuple(faults),
        whole=whole,
    )


def _is_whole(run: Run) -> bool:
    endings = [rank.ending for rank in run.ranks]
    unrecorded = any(ending.how == "unrecorded" for ending in endings)
    failed_later = any(ending.status for ending in endings if ending.how == "finished")
    lacks_weights = run.saved is not None and run.saved.may_be_logs_alone
    return not (lacks_weights or unrecorded or failed_later or run.damaged or UNFOLLOWED in run.blind_spots)


def _shows_enough(run: Run) -> bool:
    """A saved model needs its weights, a recording a step, and a log more than a learning rate."""
    if run.saved:
        return bool(run.saved.tensors)
    if run.ranks:
        return bool(run.last_step)
    return any(len(curve) >= 2 for name, curve in run.curves.items() if "loss" in name or name == "reward")


def overall_verdict(judgements: Sequence[Judgement]) -> Verdict:
    """A run that was too short to judge leaves the others clean. One that we could not follow does not."""
    verdicts = {judgement.verdict for judgement in judgements}
    if "findings" in verdicts:
        return "findings"
    return "clean" if "clean" in verdicts and all(one.whole for one in judgements) else "undecided"


def in_reading_order(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Causes first; among them the gravest, then the earliest, since later faults often follow from it."""
    return tuple(
        sorted(findings, key=lambda f: (f.kind != "cause", _URGENCY[f.severity], f.run, f.step or 0))
    )
