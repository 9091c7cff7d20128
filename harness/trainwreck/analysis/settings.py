"""All of a run's settings, by name."""

from typing import Any

from trainwreck.run.model import Run
from trainwreck.run.records.settings import Setup

_MEASUREMENTS = ("first_checksum", "output_head")


def settings_of(run: Run) -> dict[str, Any]:
    merged = {name: value for event in run.events_of(Setup) for name, value in event.values.items()}
    return {name: value for name, value in {**merged, **run.settings}.items() if name not in _MEASUREMENTS}


def at_default(run: Run) -> dict[str, bool]:
    """For each setting that has a default, whether it was left there."""
    return {name: same for event in run.events_of(Setup) for name, same in event.is_default.items()}
