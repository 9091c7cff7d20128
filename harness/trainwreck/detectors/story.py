"""Downgrades the findings that an earlier error explains, and points each symptom to the causes that can."""

import math
from collections.abc import Mapping, Set
from dataclasses import replace

from trainwreck.detectors.base import Detector, Fault
from trainwreck.detectors.symptoms.likely_causes import ADVICE, Advice, advised
from trainwreck.run.model import Run

NAN_ORIGIN = "nan-origin"


def as_one_story(faults: Mapping[Detector, Fault], cleared: Set[str], run: Run) -> dict[Detector, Fault]:
    told = {detector: _after(fault, detector, faults) for detector, fault in faults.items()}
    if not _causes(told):
        told |= _borne_out(told)
    causes = _causes(told)
    for detector, fault in told.items():
        if advice := ADVICE.get(detector.name):
            explaining = [one.name for one in causes if _can_explain(one, told[one], advice, fault)]
            told[detector] = advised(fault, advice, run, explaining, cleared)
    return told


def _can_explain(cause: Detector, found: Fault, advice: Advice, symptom: Fault) -> bool:
    """Most causes hold from the start, whenever they were measured. A NaN begins at its step."""
    if cause.name == NAN_ORIGIN and (found.step or 0) > (symptom.step or math.inf) + 1:
        return False
    return cause.name in advice.detectors or (found.family or cause.family) in advice.families


def _causes(faults: Mapping[Detector, Fault]) -> list[Detector]:
    return [one for one, fault in faults.items() if one.kind == "cause" and fault.severity != "note"]


def _borne_out(faults: Mapping[Detector, Fault]) -> dict[Detector, Fault]:
    """What may have been meant is a warning once the run shows the symptom that it is known for."""
    symptoms = {one.name for one, fault in faults.items() if fault.severity != "note"} & ADVICE.keys()
    suspected = {name for symptom in symptoms for name in ADVICE[symptom].detectors}
    return {one: replace(fault, severity="warning") for one, fault in faults.items() if one.name in suspected}


def _after(fault: Fault, detector: Detector, faults: Mapping[Detector, Fault]) -> Fault:
    for other, earlier in faults.items():
        can_lead_to_it = other is not detector and other.family in detector.follows
        if can_lead_to_it and earlier.severity == "error" and (earlier.step or 0) <= (fault.step or 0):
            message = f"{fault.message}\nThis may well follow from {other.name}."
            return replace(fault, severity="note", message=message)
    return fault
