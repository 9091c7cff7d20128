"""Where each model's weights came from, and what has stepped.

The integrations fill this in, and the observers read it. Paths stay in memory.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainwreck.recorder.loop.settings import innermost
from trainwreck.recorder.tensors.corners import Corners
from trainwreck.run.measurements.weights import Load


@dataclass
class Origin:
    folder: str | None = None  # of the adapter that was loaded last
    trained: bool = False  # since it was loaded, so that a later run does not start from the checkpoint
    fresh: set[str] = field(default_factory=set)  # weights that the checkpoint lacked, and were drawn anew
    vocabulary: int | None = None  # as it was loaded, before any resizing
    optimizer_rate: float | None = None  # the peak rate of an optimizer that was saved with these weights
    load_number: int | None = None  # from a load with mismatched names, until one whose names all match
    files: list[str] = field(default_factory=list)  # that `from_pretrained` read
    unfilled: dict[str, Corners] = field(default_factory=dict)  # parameters, as the last load left them
    trainer_loads: bool = False  # a Trainer is at work, whose loads are compared with its checkpoints
    resumed: Load | None = None  # until the run that resumed takes it


origins = weakref.WeakKeyDictionary[Module, Origin]()
restored_rates = weakref.WeakKeyDictionary[Optimizer, float]()
replayed_steps = weakref.WeakKeyDictionary[Optimizer, int]()  # since it was restored
# By optimizer: the weights in the file that its state came from, and its own at that moment, by their id.
saved_beside: weakref.WeakKeyDictionary[Optimizer, tuple[dict[str, Corners], dict[int, Corners | None]]] = (
    weakref.WeakKeyDictionary()
)
adapted_bases = weakref.WeakSet[Module]()  # trained inside a wrapper, which they may outlive
schedulers = weakref.WeakSet[LRScheduler]()
stepped_optimizers = weakref.WeakSet[Optimizer]()  # a run is told of only one
_latest_schedulers: weakref.WeakKeyDictionary[Optimizer, weakref.ref[LRScheduler]] = (
    weakref.WeakKeyDictionary()
)


def origin_of(model: Module) -> Origin:
    return origins.setdefault(model, Origin())


def origins_within(model: Module) -> list[Origin]:
    """Outermost first."""
    return [origins[module] for module in model.modules() if module in origins] if origins else []


def peak_rate(groups: list[dict[str, Any]]) -> float:
    return max((float(group.get("initial_lr", group.get("lr")) or 0) for group in groups), default=0.0)


def note_a_step_of(scheduler: LRScheduler) -> None:
    if (optimizer := innermost(scheduler)) is not scheduler and optimizer is not None:
        _latest_schedulers[optimizer] = weakref.ref(scheduler)
        if optimizer in replayed_steps and scheduler.last_epoch >= 0:  # its constructor steps too
            replayed_steps[optimizer] += 1


def scheduler_of(optimizer: Optimizer) -> LRScheduler | None:
    """The one that stepped last, which in a sequence of schedulers is the one in force."""
    reference = _latest_schedulers.get(innermost(optimizer))
    return reference and reference()
