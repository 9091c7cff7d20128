"""What the recorder found by running a batch again."""

import base64
from dataclasses import dataclass, field
from typing import Literal

from trainwreck.run.events.base import Event

ShownBy = Literal["positions", "trainer", "tokens"]  # what tells that a sequence holds several rows
Stage = Literal["input", "update", "forward", "loss", "backward"]


@dataclass(frozen=True, kw_only=True)
class GradientSample(Event):
    """The same few values of some tensors' gradients, as applied and as computed a second time."""

    kind = "gradient-probe"
    parts = ("gradient-probe",)

    gave_up: str | None = None  # why there is nothing to compare
    repeated_at: int | None = None  # a step whose gradient was the last one's, which asked for this probe
    tensors: list[str] = field(default_factory=list)
    applied: str | None = None  # packed float32, a row for each tensor
    recomputed: str | None = None

    def __post_init__(self) -> None:
        sizes = {
            len(base64.b64decode(packed or "", validate=True)) for packed in (self.applied, self.recomputed)
        }
        size = sizes.pop()
        if sizes or bool(size) != bool(self.tensors) or size % (4 * len(self.tensors) or 1):
            raise ValueError("the values do not fill a row for each tensor")


@dataclass(frozen=True, kw_only=True)
class AttentionLeak(Event):
    """How far some outputs moved when other tokens were changed, as a share of those tokens' own move."""

    kind = "attention"
    parts = ("attention",)

    source: Literal[
        "future", "other-row"
    ]  # a sequence's later tokens were changed, or the rows before a join
    leak: float  # at the positions that should not notice
    noise: float  # in other sequences
    exact: bool  # false in half precision, and for quantized weights
    predicts_next: bool | None = None  # for `future`
    shown_by: ShownBy | None = None  # for `other-row`
    has_mask: bool | None = None  # for `other-row`


@dataclass(frozen=True, kw_only=True)
class JoinedRows(Event):
    """Sequences hold several rows."""

    kind = "joined-rows"
    parts = ("attention",)

    shown_by: ShownBy
    examples: bool  # false for plain text, which is probed only where its positions restart


@dataclass(frozen=True, kw_only=True)
class NanOrigin(Event):
    """Where a NaN or an infinity was first made."""

    kind = "nan-origin"
    parts = ("nan-origin", "nan-trace", "nan-graph", "gradients", "weights")

    stage: Stage
    micro_batch: int | None = None
    module: str | None = None  # empty for the model itself
    module_class: str | None = None
    operation: str | None = None
    dtype: str | None = None
    tensor: str | None = None
    peak: float | None = None  # the operation's result in float32, where that is over its dtype's `limit`
    limit: float | None = None
    replayed: bool | None = None  # where no module was found: whether the batch was run again
    after: str | None = None  # where no module was found: the last one with sound inputs
    seen_at_once: bool = False  # a weight was found straight after its update, and not by the next step
