"""What becomes of a GradScaler's factor, and of an fp16 gradient without one."""

from trainwreck.run.records.base import Event
from trainwreck.run.records.call import Call
from trainwreck.run.records.graph import Graph


class Unscaling(Event, derived_from=Call, parts=("unscaling", "optimizer")):
    """The first update that follows a scaled loss."""

    scale: float
    by_the_scaler: bool  # its `step` or its `unscale_` was called
    norm: float  # after the backward pass, with the scale taken out
    # Where the scaler was not called, the largest norm that clipping or the optimizer was given.
    given_norm: float | None = None


class WideGradient(Event, derived_from=Graph, parts=("underflow",)):
    """The first cross-entropy's logits were not in fp16."""


class HalfGradient(Event, derived_from=Graph, parts=("underflow",)):
    """A cross-entropy's gradient where it first arrives in fp16. Exactly, each of its rows would sum to 0."""

    classes: int
    target_weight: float  # by which a target's loss is multiplied: the loss scale, over the targets of a step
    lost: float  # the rows' sums, as a share of the pull on their targets
