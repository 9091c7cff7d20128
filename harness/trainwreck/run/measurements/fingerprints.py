"""What `trainwreck compare` sets side by side, and `trainwreck show` lists."""

from trainwreck.run.records.base import Event, Fields, Public
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.state import State

SAMPLED_VALUES = 32  # of each tensor, at positions that depend only on its size
MOST_SAMPLED_TENSORS = 128  # in one step
PROJECTIONS = 4  # of each sample's inputs and outputs


class StartingTensor(Fields):
    shape: Public[list[int]]  # of a sharded weight, this rank's part
    dtype: Public[str]
    bits: int  # the sum of all its values as integers, so that a change to a single one shows
    values: list[float]  # a sample. Empty where it is quantized
    trainable: bool | None = None


class StartingWeights(Event, derived_from=State, parts=("fingerprints",)):
    """The weights before the first update, frozen ones too. Only rank 0 writes it."""

    tensors: Public[dict[str, StartingTensor]]
    complete: bool  # false where the model has more


class SamplePrints(Event, derived_from=Batch, parts=("fingerprints",)):
    """All of one rank's samples in a step. Each list has an entry for each sample, or is None."""

    samples: str  # packed records of `format.SAMPLE`
    tokens: list[int] | None  # a hash of the token ids
    targets: list[int] | None  # a hash of the labels, and of which tokens are in the loss
    inputs: list[list[float]] | None  # signed sums over the inputs that are not tokens
    outputs: list[list[float]] | None  # the same over the model's output, where padding cannot change it
    further_targets: list[int] | None = None  # a hash of a span's end, or of a multi-label sample's classes


class TensorPrints(Event, derived_from=State, parts=("fingerprints",)):
    """Some trainable tensors around one update. Only rank 0 writes it.

    The strings are packed float32, with SAMPLED_VALUES for each of `names`.
    """

    names: list[str]
    norms: list[float | None]  # of each gradient, before clipping
    gradients: str  # as the optimizer got them, and free of any loss scale
    before: str
    after: str
