"""What the recorder found by following a gradient, or by running a batch again."""

from typing import ClassVar, Literal

from trainwreck.run.records.base import Event, Public
from trainwreck.run.records.data import Data
from trainwreck.run.records.gradients import require_rows
from trainwreck.run.records.probe import Probe

ShownBy = Literal["positions", "trainer", "tokens"]  # what tells that a sequence holds several rows


class GradientReplay(Event, stored_in=Probe):
    """A sample of one backward pass's gradient, and of the same batch's when it was run again on one device."""

    tensors: Public[list[str]]
    original: Public[str]
    recomputed: Public[str]
    # The probe's own noise, which is measured only after a replay has disagreed.
    repeated: Public[str | None] = None  # once more, unchanged
    reseeded: Public[str | None] = None  # with other dropout masks

    def __post_init__(self) -> None:
        noise = [packed for packed in (self.repeated, self.reseeded) if packed is not None]
        require_rows(self.tensors, [self.original, self.recomputed, *noise])


class AttentionLeak(Event, kind="attention", stored_in=Probe):
    """How far some outputs moved when other tokens were changed, as a share of those tokens' own move."""

    columns: ClassVar = {"moved": "leak", "noise": "noise"}

    # A sequence's later tokens were changed, or the rows before a join.
    source: Literal["future", "other-row"]
    leak: float  # at the positions that should not notice
    noise: float  # in a repeat, and after a change that cannot matter, such as one to another sequence
    exact: bool  # false in half precision, and for quantized weights
    predicts_next: bool | None = None  # for `future`
    shown_by: ShownBy | None = None  # for `other-row`
    has_mask: bool | None = None  # for `other-row`


class JoinedRows(Event, stored_in=Data, parts=("attention",)):
    """Sequences hold several rows."""

    shown_by: ShownBy
    examples: bool  # false for plain text, which is probed only where its positions restart


class OwnCodeProbed(Event, stored_in=Probe):
    """A probe ran a model that is not stock, and so may have changed whatever state that keeps."""
