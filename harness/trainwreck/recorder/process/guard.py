"""Keeps a fault in the recorder from reaching the run."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from trainwreck.recorder.process.active import warn
from trainwreck.recorder.process.devices import lasting_fault
from trainwreck.run.records.progress import BlindSpot

P = ParamSpec("P")
T = TypeVar("T")


class CannotSee(Exception):
    """A known limit, such as a sharded model that cannot be run again. It is recorded with no warning."""

    def __init__(self, why: str, remedy: str | None = None) -> None:
        super().__init__(why)
        self.remedy = remedy


class Guard:
    """Runs the parts of the recorder. A part that fails is switched off and becomes a blind spot."""

    def __init__(self) -> None:
        self.blind_spots: dict[str, BlindSpot] = {}

    def __call__(self, part: str, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        if part in self.blind_spots:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self.give_up(part, error)
        return None

    def give_up(self, part: str, error: Exception) -> None:
        if part in self.blind_spots:
            return
        if isinstance(error, CannotSee):
            self.blind_spots[part] = BlindSpot(part=part, why=str(error), remedy=error.remedy)
        elif fault := lasting_fault(error):  # the script's own next call to the device raises it too
            self.blind_spots[part] = BlindSpot(part=part, why=f"the GPU had stopped: {fault}")
        else:
            self.blind_spots[part] = failure_of(part, error)
            warn(f"no longer recording {part}: {error!r:.300}. The run goes on.")


def failure_of(part: str, error: Exception) -> BlindSpot:
    """The message stays out of the recording, since it can hold a path or training text."""
    return BlindSpot(part=part, why=f"the recorder failed here with {type(error).__name__}", failed=True)
