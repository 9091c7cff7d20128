"""Adds to a fault what no detector judges by: the line of the user's code, and what the libraries said of it."""

import re
from dataclasses import replace

from trainwreck.detectors.base import Detector, Fault, Location, lines
from trainwreck.detectors.wording import shortened
from trainwreck.run.measurements.agreement import ReplacedMethods, Replacement
from trainwreck.run.measurements.context import LibraryWarning, Place
from trainwreck.run.model import Run

MAX_QUOTED = 240
# What other calls and releases name the same setting.
_OTHER_NAMES = {"learning_rate": ("lr",), "dtype": ("torch_dtype",), "max_length": ("max_seq_length",)}


def in_context(fault: Fault, detector: Detector, run: Run) -> Fault:
    if detector.replaced:
        fault = _with_a_replacement(fault, detector.replaced, run)
    if detector.warned:
        fault = _with_a_warning(fault, detector.warned, run)
    roles = (fault.at or detector.at).split(",")
    return replace(fault, location=fault.location or _location(fault, roles, run))


def _with_a_warning(fault: Fault, pattern: str, run: Run) -> Fault:
    said = [warning for warning in run.events_of(LibraryWarning) if re.search(pattern, warning.message)]
    if not said:
        return fault
    quote = f"{said[0].library} warned: {shortened(said[0].message, MAX_QUOTED)}"
    evidence = {**fault.evidence, "library_warnings": list(dict.fromkeys(one.message for one in said))}
    return replace(fault, message=lines(fault.message, quote), evidence=evidence)


def _with_a_replacement(fault: Fault, pattern: str, run: Run) -> Fault:
    for event in run.events_of(ReplacedMethods)[:1]:
        for one in event.found:
            if re.search(pattern, one.name.rpartition(".")[2]):
                said = f"{one.name} has been replaced by {one.by or 'your own code'}."
                message = f"{fault.message}\n{said} Try the run without that."
                return replace(fault, message=message, location=fault.location or replaced_at(one))
    return fault


def replaced_at(replacement: Replacement) -> Location | None:
    file, line = replacement.file, replacement.line
    return Location(file, line, replacement.text) if file and line else None


def _location(fault: Fault, roles: list[str], run: Run) -> Location | None:
    """Where the setting is written, if it is. Otherwise the call that has the first of the roles."""
    step = fault.step or 0
    # Of several loads at one step, the earlier ones build what the last one loads into.
    loads = [place for place in reversed(run.events_of(Place)) if place.role == "load"]
    others = [place for place in run.events_of(Place) if place.role != "load"]
    nearest_first = sorted([*others, *loads], key=lambda place: (place.step > step, abs(place.step - step)))
    places = [place for role in roles for place in nearest_first if place.role == role.strip()]
    names = (fault.setting, *_OTHER_NAMES.get(fault.setting or "", ()))
    configs = [place for place in nearest_first if place.role == "config"]
    for place in (*configs, *places, *nearest_first):
        if line := next((place.arguments[name] for name in names if name in place.arguments), None):
            return _line_of(place, line)
    return replace(_line_of(places[0], places[0].line), is_only_the_call=True) if places else None


def _line_of(place: Place, line: int) -> Location:
    return Location(place.file, line, dict(enumerate(place.source or (), place.line)).get(line) or None)
