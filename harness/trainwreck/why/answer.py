"""What `trainwreck why` reports. Most attributes are named as the keys of its JSON."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from trainwreck.analysis.diagnosis import finding_json
from trainwreck.analysis.strict_json import strict
from trainwreck.detectors.judge import Finding
from trainwreck.why.advice import Edit
from trainwreck.why.changes import HIGHER, LOWER
from trainwreck.why.course import Course
from trainwreck.why.symptoms import Symptom

Verdict = Literal["explained", "unexplained", "no-symptom"]
WEAK = 0.5  # of the largest gain


@dataclass(frozen=True)
class Tried:
    change: str
    course: Course
    reason: str | None  # why it is no cure
    gain: float = 0.0  # how much better it ends than the plain run, as a share
    factor: float | None = None  # of the learning rate
    factors_tried: Sequence[float] = ()
    alarms: Sequence[str] = ()  # the detectors that still warn
    edits: Sequence[Edit] = ()
    symptom_stays: bool = False  # only then is the change ruled out as a cure

    @property
    def helped(self) -> bool:
        return self.reason is None

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        del fields["course"]
        edits = fields.pop("edits")
        for edit in edits:
            edit["location"] = edit["location"] and {key: edit["location"][key] for key in ("file", "line")}
        first = edits[0] if edits else dict.fromkeys(("fix", "setting", "location"))
        head = {"change": self.change, "helped": self.helped, **self.course.to_dict()}
        return {**head, **fields, **first, "edits": list(edits)}


@dataclass(frozen=True)
class NotTried:
    change: str
    reason: str
    applicable: bool = True  # false where there was nothing to change


@dataclass(frozen=True)
class Answer:
    findings: Sequence[Finding]  # of the plain run
    plain: Course
    symptoms: Sequence[Symptom] = ()
    experiments: Sequence[Tried] = ()
    not_tried: Sequence[NotTried] = ()
    repeat: Course | None = None  # the plain run once more, with another seed if the script sets none
    shortfall: str | None = None  # why the plain run was too short to judge
    notes: Sequence[str] = ()

    @property
    def verdict(self) -> Verdict:
        if any(one.helped for one in self.experiments):
            return "explained"
        return "unexplained" if any(symptom.sure for symptom in self.symptoms) else "no-symptom"

    @property
    def exit_status(self) -> int:
        return 1 if self.verdict != "no-symptom" else 3 if self.shortfall else 0

    def to_dict(self) -> dict[str, Any]:
        symptoms = () if self.verdict == "no-symptom" else self.symptoms
        return strict(
            {
                "verdict": self.verdict,
                "symptoms": [asdict(symptom) for symptom in symptoms],
                "findings": [finding_json(finding) for finding in self.findings],
                "plain": self.plain.to_dict(),
                "repeat": self.repeat and self.repeat.to_dict(),
                "experiments": [one.to_dict() for one in self.experiments],
                "not_tried": [asdict(one) for one in self.not_tried],
                "shortfall": self.shortfall,
                "notes": list(self.notes),
            }
        )


def best_first(experiments: Sequence[Tried], suspects: Collection[str]) -> list[Tried]:
    """Another rate makes up for many a fault, so a change that takes the fault away comes before it."""
    most = max((one.gain for one in experiments if one.helped), default=0.0)

    def rank(one: Tried) -> tuple[float, ...]:
        if not one.helped:
            return (1, -one.gain)
        is_weak, is_rate = one.gain < WEAK * most, one.change in (LOWER, HIGHER)
        return (0, one.change not in suspects, is_weak, len(one.alarms), is_rate, -one.gain)

    return sorted(experiments, key=rank)
