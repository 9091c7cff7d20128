"""What every kind of record has."""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, ClassVar, Self, TypeVar, dataclass_transform

UNSET = -1
NAMES_KEPT = 6

# What `diagnose --no-text` leaves of a field. With no mark, only a single number, a flag or a fixed choice stays.
T = TypeVar("T")
Public = Annotated[T, "public"]  # figures, names of layers, classes, functions and metrics, and our own words
Private = Annotated[T, "private"]  # None, as `watch --no-text` records it, so that detectors do without it
SourceFile = Annotated[T, "source-file"]  # the user's loses its folder
SavedFile = Annotated[T, "saved-file"]  # only a name that the libraries give
Details = Annotated[T, "details"]  # only the figures
SettingValues = Annotated[T, "settings"]  # only figures, versions and the libraries' choices


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class Fields:
    """Each subclass is a dataclass whose fields are given by keyword.

    mypy keeps it frozen. At run time that would make each of a model's thousands of rows four times as slow to build.
    """

    def __init_subclass__(cls) -> None:
        dataclass(unsafe_hash=True, kw_only=True)(cls)


class Record(Fields):
    """One line of a recording. None stands for "does not apply".

    A field that is added to a released kind needs a default, which older recordings then get.
    """

    kind: ClassVar[str]  # its name in the file. By default, `loss-scale` for `LossScale`
    parts: ClassVar[tuple[str, ...]]  # of the recorder, as its blind spots name them. By default, the kind
    derived_from: ClassVar["type[Record] | None"]
    stored_in: ClassVar["type[Named] | None"]
    columns: ClassVar[dict[str, str]] = {}  # a field of `stored_in` -> the field of this class that fills it

    def __init_subclass__(
        cls,
        kind: str | None = None,
        parts: tuple[str, ...] | None = None,
        derived_from: "type[Record] | None" = None,
        stored_in: "type[Named] | None" = None,
    ) -> None:
        super().__init_subclass__()
        cls.kind = kind or re.sub(r"\B(?=[A-Z])", "-", cls.__name__).lower()
        cls.parts = (cls.kind,) if parts is None else parts
        cls.derived_from, cls.stored_in = derived_from, stored_in

    def at(self, step: int) -> Self:
        """This record with `step` filled in, if it has a step and none was given."""
        return replace(self, step=step) if getattr(self, "step", None) == UNSET else self  # type: ignore[call-arg]


class Event(Record):
    """Evidence that is not measured at every step, such as a probe's result. `Run.events_of` returns it."""

    step: int = UNSET  # the recorder fills it in
    rank: int = UNSET  # the reader fills it in

    def measurements(self) -> dict[str, Any]:
        """The fields as plain data, for a finding's evidence."""
        return {name: value for name, value in asdict(self).items() if name not in ("step", "rank")}

    def as_stored(self) -> "Event":
        if self.stored_in is None:
            return self
        details = self.measurements()
        columns = {column: details[name] for column, name in self.columns.items()}
        return self.stored_in(step=self.step, name=self.kind, details=details, **columns)


class Named(Event):
    """A record whose `details` depend on its `name`. They are scalars, or the fields of that measurement."""

    name: Public[str]
    details: Details[dict[str, Any]] = field(default_factory=dict)
