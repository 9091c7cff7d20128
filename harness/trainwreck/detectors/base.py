"""What a detector is, what it is given, and what it reports."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from typing import Any, Literal, NoReturn, get_args

from trainwreck.run.model import E, Run
from trainwreck.run.records.base import Record
from trainwreck.run.records.progress import KeptBatch, Log, Step
from trainwreck.run.records.settings import Settings

Severity = Literal["error", "warning", "note"]
Kind = Literal["symptom", "cause"]
# Of two faults at one step, that of the earlier family is given first, since the other may follow from it.
Family = Literal[
    "adapter",
    "checkpoint",
    "data",
    "tokenizer",
    "labels",
    "packing",
    "attention",
    "precision",
    "preference",
    "loss",
    "gradient",
    "optimizer",
    "distributed",
    "evaluation",
]
Needs = tuple[type[Record], ...]

# Remedies that many detectors give.
PLAIN_RUN = "Record a few steps on one device, with the probes on, and no sharding, compiling or fused loss."
PLAIN_LOSS = "Compute the loss with torch's cross_entropy or the model's own, and not a fused kernel."
TWO_STEPS = "Let the run take two steps."

_ATTRIBUTES: dict[type[Record], str] = {Settings: "settings", Log: "logged", KeptBatch: "batches"}


class NotChecked(Exception):
    """We could not see what a detector needs. The message says what, and `remedy` how to let us see it."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.remedy = remedy


class NotApplicable(NotChecked):
    """There was nothing to check: the run has no adapter, say, or only one rank."""


class Undeclared(Exception):
    """A detector read evidence that is not in its `needs`."""


@dataclass(frozen=True)
class _Hidden:
    kind: type[Record]

    def refuse(self, *_: Any) -> NoReturn:
        raise Undeclared(f"{self.kind.__name__} is not in the detector's `needs`")

    __getattr__ = __getitem__ = __contains__ = __iter__ = __len__ = refuse


@dataclass(frozen=True, eq=False)
class RunView(Run):
    """A run as one detector may see it."""

    needs: Needs = ()

    @classmethod
    def of(cls, run: Run, needs: Needs) -> "RunView":
        shown: dict[str, Any] = {name: getattr(run, name) for name in Run.__dataclass_fields__}
        shown |= {name: _Hidden(kind) for kind, name in _ATTRIBUTES.items() if kind not in needs}
        return cls(**shown, needs=needs)

    def events_of(self, kind: type[E]) -> list[E]:
        if kind not in self.needs:
            _Hidden(kind).refuse()
        return super().events_of(kind)

    def require(self, kind: type[E], otherwise: str) -> list[E]:
        """The events of a kind that the recorder writes wherever their subject is present."""
        if events := self.events_of(kind):
            return events
        raise NotApplicable(otherwise)

    def first(self, kind: type[E], otherwise: str) -> E:
        return self.require(kind, otherwise)[0]

    def on_first_rank(self, kind: type[E]) -> list[E]:
        return [event for event in self.events_of(kind) if event.rank == self.ranks[0].rank]

    @property
    def first_step(self) -> int:
        return self.settings.get("first_step", 1)

    @property
    def finished(self) -> bool:
        return self.ranks[0].ending.how == "finished"


@dataclass(frozen=True)
class Location:
    """A place in the user's own code."""

    file: str
    line: int
    text: str | None = None
    is_only_the_call: bool = False  # and what has to change may be elsewhere


@dataclass(frozen=True)
class Fault:
    """What a detector saw. `message` is a few sentences, one to a line."""

    severity: Severity
    message: str
    fix: str
    step: int | None = None
    evidence: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    rank: int | None = None
    location: Location | None = None
    setting: str | None = None  # the name of the argument to change
    at: str = ""  # in place of the detector's own `at`
    family: Family | None = None  # in place of the detector's own, for the reader


def lines(*sentences: str | None) -> str:
    return "\n".join(filter(None, sentences))


def gravest(faults: Iterable[Fault | None]) -> Fault | None:
    """The first alarm, or else the first note."""
    return min(filter(None, faults), key=lambda fault: fault.severity == "note", default=None)


Check = Callable[[RunView], Fault | None]


@dataclass(frozen=True)
class Detector:
    """`check` returns the fault, or None where the suspect is cleared, or raises NotChecked or NotApplicable.

    `page` is the Markdown that `trainwreck explain` shows. A detector with a `family` names a cause.
    `needs` lists the kinds of evidence that `check` reads, and it is given no others. `parts` are the parts of
    the recorder that it relies on, beyond those that write these kinds. `detectors/needs.py` enforces both.
    `at` lists the roles of the places in the user's code where the fault is put right, likeliest first, and
    `warned` is a pattern for the libraries' warnings that bear on it. `replaced` is one for the names of library
    methods whose replacement can cause it. `detectors/context.py` adds all three to a fault.
    """

    name: str
    check: Check
    page: str
    family: Family | None = None
    needs: Needs = ()
    parts: tuple[str, ...] = ()
    at: str = ""
    warned: str | None = None
    replaced: str | None = None
    follows: tuple[Family, ...] = ()  # after an error of these families, its own alarm is only a note
    needs_recording: bool = False  # of a symptom. Every cause does
    # When an alarm is printed during the run. Later steps may clear the second kind, and later calls the third.
    sure: Literal["at-once", "once-it-lasts", "at-the-end"] = "at-once"

    @property
    def kind(self) -> Kind:
        return "cause" if self.family else "symptom"

    def __call__(self, run: Run) -> Fault | None:
        return self.check(RunView.of(run, self.needs))


def detector(*needs: type[Record], needs_step: bool = True, **options: Any) -> Callable[[Check], Detector]:
    """Makes a Detector of a file's `check`. The file gives its name, the docstring its page, the folder its family."""

    def declare(check: Check) -> Detector:
        *_, folder, file = check.__module__.split(".")
        name = (f"saved_{file}" if folder == "saved" else file).replace("_", "-")
        if folder in get_args(Family):
            options["family"] = folder
        page = sys.modules[check.__module__].__doc__ or ""
        return Detector(name, check, page, needs=(Step, *needs) if needs_step else needs, **options)

    return declare


def detectors_in(package: str, *files: str) -> tuple[Detector, ...]:
    """Those of the files that have a `check`, in the order given."""
    modules = [import_module(f"{package}.{file}") for file in files]
    return tuple(module.check for module in modules if hasattr(module, "check"))
