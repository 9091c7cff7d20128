"""The conditions that `trainwreck why` can change, as they were really in force."""

from typing import Literal

from trainwreck.run.records.base import Event, Public

Order = Literal["in-order", "shuffled", "stream"]


class Conditions(Event):
    """Written only under `why`. Each covers its run so far, and so replaces the one before."""

    half_weights: Public[str | None] = None  # `float16` or `bfloat16`, if any weight is
    autocast: Public[str | None] = None  # likewise, if a pass with gradients ran under autocast
    half_tensors: bool = False  # in the graph of the loss
    first_rate: float | None = None  # the first above zero with which an optimizer stepped
    clipped_by: float | None = None  # the largest factor by which clipping shrank a gradient
    order: Order | None = None  # None where no DataLoader was seen
    attention: Public[str | None] = None  # the implementation, unless it is the eager one
    checkpointing: bool = False
    compiled: bool = False
