"""Sums up the checks that gave no finding: what we could not see, and how many passed or do not apply."""

from collections import defaultdict
from dataclasses import dataclass

from trainwreck.analysis.diagnosis import Diagnosis
from trainwreck.detectors import DETECTORS
from trainwreck.detectors.wording import listed, sentence
from trainwreck.report.text import counted, plain

MOST_NAMES = 6
NEEDS_RECORDING = "a log cannot show them. Record the run: trainwreck watch train.py"
_RECORDER = "recorder:"


@dataclass(frozen=True)
class Gap:
    what: str
    reason: str  # with the way to let us see it
    names: tuple[str, ...] = ()  # the checks, where `what` only counts them


def fold_unchecked(diagnosis: Diagnosis) -> list[Gap]:
    """One entry for each reason, the recorder's own first, and one for all the causes that a log cannot show."""
    causes = {detector.name for detector in DETECTORS if detector.kind == "cause"}
    logs = {run.run for run in diagnosis.runs if run.source == "log"}
    runs_of: dict[tuple[str, str], list[int]] = defaultdict(list)
    beyond_logs = set()
    unseen = [entry for entry in diagnosis.not_checked if entry.applicable]
    for entry in sorted(unseen, key=lambda entry: not entry.detector.startswith(_RECORDER)):
        if entry.detector in causes and entry.run in logs and not entry.is_ignored:
            beyond_logs.add(entry.detector)
        else:
            reason = " ".join(filter(None, (sentence(entry.reason), entry.remedy)))
            runs_of[entry.detector, reason].append(entry.run or 0)

    names_of: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (name, reason), runs in runs_of.items():
        where = "" if len(runs) >= len(diagnosis.runs) else f" ({listed('run', runs)})"
        names_of[where, reason].append(name)
    ignored = {entry.reason for entry in unseen if entry.is_ignored}  # these are named however many they are
    gaps = []
    for (where, reason), names in names_of.items():
        # A blind spot goes by the checks that it held up, if there are any.
        checks = [name for name in names if not name.startswith(_RECORDER)] or names
        if reason in ignored or len(checks) <= MOST_NAMES:
            gaps.append(Gap(plain(", ".join(checks)) + where, plain(reason)))
        else:
            gaps.append(Gap(counted(len(checks), "check") + where, plain(reason), tuple(map(plain, checks))))
    if beyond_logs:
        gaps.append(Gap(counted(len(beyond_logs), "cause"), NEEDS_RECORDING, tuple(sorted(beyond_logs))))
    return gaps


def inapplicable(diagnosis: Diagnosis) -> dict[str, str]:
    """The checks that had nothing to check in any run, each with its reason."""
    concerned = {
        *diagnosis.passed,
        *(finding.detector for finding in diagnosis.findings),
        *(entry.detector for entry in diagnosis.not_checked if entry.applicable),
    }
    entries = (entry for entry in diagnosis.not_checked if entry.detector not in concerned)
    return dict(sorted((entry.detector, plain(sentence(entry.reason))) for entry in entries))


def check_counts(diagnosis: Diagnosis) -> str:
    """`31 checks passed, and 20 do not apply.` Empty where there are none of either."""
    absent = len(inapplicable(diagnosis))
    if not diagnosis.passed and not absent:
        return ""
    rest = f", and {absent} {'does' if absent == 1 else 'do'} not apply" if absent else ""
    return f"{counted(len(diagnosis.passed), 'check')} passed{rest}."
