"""Evidence that several cause detectors read from a recording."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from trainwreck.detectors.base import TWO_STEPS, NotApplicable, NotChecked, RunView
from trainwreck.run.measurements.generation import Generation
from trainwreck.run.measurements.model import Declarations
from trainwreck.run.measurements.weights import Adapter
from trainwreck.run.model import E
from trainwreck.run.samples import Sample


def summed(events: Sequence[E]) -> E:
    """The counts of several events as one. Its step, its rank and all but its counts are those of the first."""
    counts = {name for name, value in vars(events[0]).items() if type(value) is int} - {"step", "rank"}
    return replace(events[0], **{name: sum(getattr(event, name) for event in events) for name in counts})


def by_whole_step(events: Iterable[E], ranks: int) -> dict[int, list[E]]:
    """Of the steps at which every rank wrote one."""
    by_step = defaultdict(list)
    for event in events:
        by_step[event.step].append(event)
    return {step: found for step, found in by_step.items() if len(found) == ranks}


def require_ranks(run: RunView) -> None:
    if run.settings.get("world_size", len(run.ranks)) < 2:
        raise NotApplicable("It needs two ranks or more.")
    if len(run.ranks) < 2:
        raise NotChecked("Only one rank is in this folder.", "Copy every node's recording into one folder.")


def adapter_event(run: RunView) -> Adapter:
    return run.first(Adapter, "No peft adapter was seen in training.")


def generate_events(run: RunView) -> list[Generation]:
    return run.require(Generation, "No call of generate was seen.")


def rows_of(samples: Sequence[Sample]) -> list[int]:
    return list(dict.fromkeys(sample.row for sample in samples if sample.row is not None))


def declarations(run: RunView) -> Declarations:
    if events := run.events_of(Declarations):
        return events[0]
    raise NotChecked("It needs two steps, recorded by this release or a later one.", TWO_STEPS)
