"""A Run: all that a detector may know. It holds no case id, command line, path, run name or console text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainwreck.run.records.base import Event
from trainwreck.run.samples import Batches
from trainwreck.run.saved.facts import SavedModel

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
E = TypeVar("E", bound=Event)

RECORD_AGAIN = "Copy the recording again from where it was made, or record the run again."
UNKNOWN_KIND = "unknown"  # of a line that is damaged beyond recognition


@dataclass(frozen=True, eq=False)
class Series:
    """One figure over strictly increasing steps. A NaN is a measured NaN: a gap has no entry."""

    steps: Ints
    values: Floats

    @classmethod
    def of(cls, steps: ArrayLike, values: ArrayLike) -> "Series":
        return cls(np.asarray(steps, dtype=np.int64), np.asarray(values, dtype=np.float64))

    def __len__(self) -> int:
        return len(self.steps)

    def at(self, step: int) -> float | None:
        index = int(np.searchsorted(self.steps, step))
        return float(self.values[index]) if index < len(self) and self.steps[index] == step else None

    def until(self, step: int) -> "Series":
        end = np.searchsorted(self.steps, step, side="right")
        return Series(self.steps[:end], self.values[:end])


EMPTY = Series.of([], [])


@dataclass(frozen=True)
class Ending:
    """How a rank stopped. `unknown`: it left no word, and is not known to be alive. `unrecorded`: a write failed."""

    how: Literal["finished", "stopped", "exception", "idle", "running", "unknown", "unrecorded"]
    exception: str | None = None
    last_batch: Mapping[str, Any] | None = None
    status: int | None = None  # of the process, where it is known. Negative for a signal
    peak_bytes: int | None = None  # on the host, up to its death
    out_of_memory_kills: int = 0  # by the kernel, in its job


@dataclass(frozen=True, eq=False)
class Rank:
    """What one process measured."""

    rank: int
    curves: Mapping[str, Series]
    samples: NDArray[np.void]  # of dtype format.STEP_SAMPLE, in step order
    ending: Ending

    def curve(self, name: str) -> Series:
        return self.curves.get(name, EMPTY)

    def until(self, step: int) -> "Rank":
        samples = self.samples[: np.searchsorted(self.samples["step"], step, side="right")]
        return replace(self, curves=_cut(self.curves, step), samples=samples)


@dataclass(frozen=True, eq=False)
class LayerGradients:
    """Gradient norms before clipping: a row for each of `steps`, a column for each of `layers`."""

    layers: tuple[str, ...]
    steps: Ints
    norms: Floats


class _Events(tuple[Event, ...]):
    """Sorted into kinds once, for all the detectors."""

    @cached_property
    def by_kind(self) -> dict[type, list[Any]]:
        found = defaultdict(list)
        for event in self:
            found[type(event)].append(event)
        return found


@dataclass(frozen=True, eq=False)
class Run:
    """One training run, from a recording or a log.

    `curves` holds `loss`, `eval_loss`, `grad_norm` and `learning_rate`, and any other logged figure under
    its own name. In a recording the loss, norm and rate are measured at every step, `skipped` and
    `loss_scale` tell what a GradScaler did, and `logged` holds what the trainer's log showed.
    A run read from a log has no `ranks`.
    """

    curves: Mapping[str, Series]
    logged: Mapping[str, Series] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    ranks: tuple[Rank, ...] = ()
    events: tuple[Event, ...] = ()
    layer_gradients: LayerGradients | None = None
    batches: Batches = field(default_factory=Batches)
    blind_spots: Mapping[str, str] = field(default_factory=dict)  # what the recorder could not see, and why
    failed_parts: frozenset[str] = frozenset()  # those blind spots that are the recorder's own fault
    remedies: Mapping[str, str] = field(default_factory=dict)  # how to let it see, for some of them
    damaged: Mapping[str, int] = field(default_factory=dict)  # lines that could not be read, by their kind

    def __post_init__(self) -> None:
        if not isinstance(self.events, _Events):
            object.__setattr__(self, "events", _Events(self.events))

    def curve(self, name: str) -> Series:
        return self.curves.get(name, EMPTY)

    def events_of(self, kind: type[E]) -> list[E]:
        """In the order of their steps, and then of their ranks."""
        return list(cast(_Events, self.events).by_kind.get(kind, ()))

    @property
    def saved(self) -> SavedModel | None:
        """Of a Run that was read from a saved model, and that holds nothing else."""
        return self.events[0] if self.events and isinstance(self.events[0], SavedModel) else None

    @cached_property
    def last_step(self) -> int:
        return max((int(series.steps[-1]) for series in self.curves.values() if len(series)), default=0)

    def until(self, step: int) -> "Run":
        """The run as it was known after `step`, to tell when a detector could first have spoken."""
        return replace(
            self,
            curves=_cut(self.curves, step),
            logged=_cut(self.logged, step),
            ranks=tuple(rank.until(step) for rank in self.ranks),
            events=tuple(event for event in self.events if event.step <= step),
        )


@dataclass(frozen=True)
class Alarm:
    """A warning or an error, as it was printed while the run lasted."""

    said_at: int  # the run's last step at that time
    detector: str
    severity: Literal["error", "warning"]
    message: str
    fix: str
    step: int | None
    rank: int | None
    evidence: dict[str, Any]
    location: tuple[str, int] | None  # a file and a line
    setting: str | None
    source: str | None = None  # the text of that line
    is_only_the_call: bool = False


@dataclass(frozen=True)
class LabelledRun:
    """A run, what to call it in a report, and what has been said of it. Detectors get only the run."""

    label: str
    run: Run
    alarms: tuple[Alarm, ...] = ()
    remarks: tuple[str, ...] = ()  # what a log's reader had to assume or leave out. `label` ends in them too
    job: int = 0  # the same for the runs of one command or script, and higher for one that began later
    number: int | None = None  # among all the runs in its folder, where only some were chosen
    script: str | None = None  # that made a recording
    has_arguments: bool = False


def with_remarks(name: str, remarks: Sequence[str]) -> str:
    return f"{name} ({'; '.join(remarks)})" if remarks else name


def _cut(curves: Mapping[str, Series], step: int) -> dict[str, Series]:
    return {name: series.until(step) for name, series in curves.items()}
