"""A gradient on its way to the optimizer, and where a NaN was made."""

import base64
from dataclasses import field
from typing import Literal

from trainwreck.run.records.base import Event, Public

Stage = Literal["input", "update", "forward", "loss", "backward"]


class GradientSample(Event, kind="gradient-probe"):
    """The same few values of some tensors' gradients. Each sample is packed float32, with a row for each tensor."""

    gave_up: Public[str | None] = None  # why there is nothing to compare
    repeated_at: int | None = None  # a step whose gradient was the last one's, which asked for this probe
    tensors: Public[list[str]] = field(default_factory=list)
    applied: Public[str | None] = None  # as the optimizer got it
    # By this rank's backward passes since `.grad` was zeroed; in format 1, by a replay.
    computed: Public[str | None] = None
    left_over: Public[str | None] = None  # what `.grad` held before them; not in format 1
    rounding: Public[str | None] = None  # the error of adding them to `.grad`; not in format 1
    by_hand: bool = False  # the script assigned `.grad`, or zeroed it between two backward passes

    def __post_init__(self) -> None:
        later = [packed for packed in (self.left_over, self.rounding) if packed is not None]
        require_rows(self.tensors, [self.applied, self.computed, *later])


def require_rows(tensors: list[str], samples: list[str | None]) -> None:
    sizes = {len(base64.b64decode(packed or "", validate=True)) for packed in samples}
    size = sizes.pop()
    if sizes or bool(size) != bool(tensors) or size % (4 * len(tensors) or 1):
        raise ValueError("the values do not fill a row for each tensor")


class NanOrigin(Event, parts=("nan-origin", "nan-trace", "nan-graph", "gradients", "weights")):
    """Where a NaN or an infinity was first made."""

    stage: Stage
    micro_batch: int | None = None
    module: Public[str | None] = None  # empty for the model itself
    module_class: Public[str | None] = None
    operation: Public[str | None] = None
    dtype: Public[str | None] = None
    tensor: Public[str | None] = None
    peak: float | None = None  # the operation's result in float32, where that is over its dtype's `limit`
    limit: float | None = None
    replayed: bool | None = None  # where no module was found: whether the batch was run again
    after: Public[str | None] = None  # where no module was found: the last one with sound inputs
    seen_at_once: bool = False  # a weight was found straight after its update, and not by the next step
    in_targets: bool = False  # the model was sound, and what the loss compares it with was not finite
