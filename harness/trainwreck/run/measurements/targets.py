"""What the model is fed, and what the loss is told to teach."""

from trainwreck.run.records.base import Event, Public
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.call import Call
from trainwreck.run.records.data import Data


class TargetClasses(Event, stored_in=Data):
    """A sample of a cross-entropy's targets since the first step. The last is written once two classes were seen."""

    steps: int
    targets: int
    ignored: int  # of those
    ignore_index: int
    classes: Public[list[int]]  # the first few among the rest
    pixels: bool


class EntityTags(Event, derived_from=Batch):
    """The labels of a token classifier whose tags begin with B- and I-, over its first steps."""

    beginnings: int
    repeated: int  # of those, straight after the same B- tag


class DiffusionTarget(Event, stored_in=Call):
    """What a diffusers scheduler declares that the model predicts, and what the loss compares it with."""

    declared: Public[str]  # its `prediction_type`
    trained: Public[str]  # in the same words


class ForeignTokenizer(Event, stored_in=Call):
    """The tokenizer was loaded from elsewhere than the pretrained model."""

    tokens: int
    embeddings: int  # as they were loaded
    # The share of ids that mean the same in the model's own tokenizer, if that is at hand.
    agreement: float | None


class FirstInputs(Event, derived_from=Batch):
    """One of the first batches, as it reached the model."""

    rows: int  # distinct ones, by the DataLoader's indices. 0 where there are none
    all_alike: bool
    size: float | None  # the root mean square of the largest floating-point input
    is_pixel_values: bool  # of a model that follows transformers' conventions
