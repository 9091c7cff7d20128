"""`@detector` takes its options untyped, and its name and page from the file."""

from pathlib import Path
from typing import get_args, get_type_hints

import trainwreck.detectors
from trainwreck.detectors import EVERY_DETECTOR
from trainwreck.detectors.base import Detector, Family


def test_every_declared_detector_is_run_under_a_name_of_its_own():
    files = Path(trainwreck.detectors.__file__).parent.rglob("*.py")
    declared = sum("\n@detector(" in file.read_text() for file in files)
    assert len({detector.name for detector in EVERY_DETECTOR}) == len(EVERY_DETECTOR) == declared


def test_each_has_its_page_and_only_known_choices():
    for detector in EVERY_DETECTOR:
        for part in ("What it checks", "Why it hurts", "Known false alarms"):
            assert part in detector.page, detector.name
        assert detector.sure in get_args(get_type_hints(Detector)["sure"]), detector.name
        assert {detector.family, *detector.follows} <= {None, *get_args(Family)}, detector.name
