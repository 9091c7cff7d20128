"""What every kind of event has."""

from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

UNSET = -1


@dataclass(frozen=True, kw_only=True)
class Record:
    """One line of a recording. None stands for "does not apply", and is written out like any other value.

    A field that is added to a released kind needs a default, which older recordings then get.
    """

    kind: ClassVar[str]  # its name in the file
    parts: ClassVar[tuple[str, ...]] = ()  # of the recorder that measure it, as its blind spots name them

    def at(self, step: int) -> Self:
        """This record with `step` filled in, if it has a step and none was given."""
        return replace(self, step=step) if getattr(self, "step", None) == UNSET else self  # type: ignore[call-arg]


@dataclass(frozen=True, kw_only=True)
class Event(Record):
    """Evidence that is not measured at every step, such as a probe's result. `Run.events_of` returns it."""

    step: int = UNSET  # the recorder fills it in
    rank: int = UNSET  # the reader fills it in

    def measurements(self) -> dict[str, Any]:
        """The fields as plain data, for a finding's evidence."""
        return {name: value for name, value in asdict(self).items() if name not in ("step", "rank")}
