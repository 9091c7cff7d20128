"""Run in, findings out. Detectors check what every healthy run keeps true, and know nothing of the cases."""

from collections.abc import Iterable

from trainwreck.detectors import stall, unfinished
from trainwreck.detectors.causes import CAUSES
from trainwreck.detectors.saved import SAVED
from trainwreck.detectors.symptoms import MEASURED_SYMPTOMS, SYMPTOMS
from trainwreck.errors import InputError

DETECTORS = (*CAUSES, *SYMPTOMS, *MEASURED_SYMPTOMS, stall.check, unfinished.check)  # of runs
EVERY_DETECTOR = (*DETECTORS, *SAVED)


def known_detectors(names: Iterable[str]) -> list[str]:
    """`names` as a list, or an error for the first that is no detector's."""
    known = [detector.name for detector in EVERY_DETECTOR]
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in known:
            raise InputError(f"no detector is named {name!r}. The detectors are: {', '.join(sorted(known))}.")
    return names
