"""trl's trainers, known by what they do, since Unsloth and others copy their source into classes of their own."""

from typing import Any, ClassVar

from trainwreck.recorder.integrations.trl.driver import TrlDriver
from trainwreck.recorder.integrations.trl.prepared_rows import dropped_rows, formatter
from trainwreck.recorder.integrations.trl.rewards import Preference, RewardsObserver
from trainwreck.recorder.process.libraries import Library


class Trl(Library):
    observers = (Preference, RewardsObserver)
    at_start: ClassVar = {"formatter": formatter, "dropped-rows": dropped_rows}

    def driver_for(self, trainer: Any) -> Any:
        return None if trainer is None else TrlDriver
