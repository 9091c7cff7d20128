"""What the model was called with, in training, in an evaluation or by `generate`."""

import base64
import zlib
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from trainwreck.run.records.base import Event, Fields, Private, Public

MAX_VALUES = 2**24
TRAINING_SET, NO_LOADER = 0, -1


@dataclass(frozen=True)
class Integers:
    shape: list[int]
    packed: str  # int32, compressed

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        packed = base64.b64encode(zlib.compress(values.astype("<i4").tobytes(), 1))
        return cls(list(values.shape), packed.decode())

    def read(self) -> NDArray[np.int64]:
        try:
            size = 4 * min(prod(self.shape), MAX_VALUES) + 1
            content = zlib.decompressobj().decompress(base64.b64decode(self.packed), size)
        except zlib.error as error:
            raise ValueError("the values are damaged") from error
        return np.frombuffer(content, "<i4").astype(np.int64).reshape(self.shape)


class SpecialToken(Fields):
    id: int
    text: str


class SpecialTokens(Fields):
    bos: int | None
    eos: int | None
    pad: int | None
    unknown: int | None  # None where that token has another job as well
    mask: int | None
    stops: list[int]  # empty without a tokenizer: a configuration's EOS is often a default that means nothing
    reserved: list[int]  # tokens that are no ordinary text. A record lists only those that it holds
    decoder_start: int | None = None
    has_tokenizer: bool = False
    adds_bos: bool = False  # the tokenizer puts BOS before a text
    terminators: list[SpecialToken] = field(default_factory=list)  # special tokens that have no other job
    end_of_turn: int | None = None  # what the chat template puts after a reply
    # Of the generation config, or of a call of `generate`.
    generation_stops: list[int] = field(default_factory=list)
    # A token classifier's B- tags that have an I- tag.
    entity_beginnings: list[int] = field(default_factory=list)


class Tokens(Fields):
    """A batch's first sequences, by positions.

    Under --no-text, each token of the text has a made-up id, which keeps only which of its neighbours it equals.
    """

    made_up: bool
    special: SpecialTokens
    input_ids: Integers
    attention_mask: Integers
    has_own_mask: bool = False  # of more dimensions than the ids
    documents: list[list[int]]  # the sequence, start and end of each
    labels: Integers | None = None
    labels_are_apart: bool = False  # from the inputs, as an encoder-decoder's are
    decoder_ids: Integers | None = None
    targets: Integers | None = None  # what the loss really scored each position against, or -100
    generated: Integers | None = None
    # What every training text so far starts with, and what every masked prompt ends with.
    common_start: list[int] | None = None
    common_end: list[int] | None = None
    prompted: bool = False  # every training text has a prompt that is not itself learned


class Input(Fields):
    """One of the tensors that the model was given, but for its labels."""

    name: str
    shape: list[int]
    rows_alike: bool | None = None  # None where it has one row, or is no plain tensor
    values: int | None = None  # how many were sampled for the next two, of the largest floating-point input
    mean: float | None = None
    std: float | None = None


@dataclass(frozen=True)
class GivenLabels:
    """What a batch's rows brought to the collator."""

    rows: int
    tokens: int  # of the inputs, without padding
    own: int  # places where a row's labels are not its inputs
    masked: int  # those of them that are -100


class Rotation(Fields):
    """The same weights have gone on to train on rows that an evaluation had held out."""

    held_out: int
    since_trained: int  # of those
    carried_rows: int  # of this evaluation's rows, those that were trained on only before that


class RowHistory(Fields):
    """An evaluation's rows among those that this rank has trained on."""

    times_trained: list[int]  # for each row that can be told from others
    distinct_trained: int  # of the rows that have been trained on at all, those that differ
    known_rows: int  # different training rows that are remembered
    remembered_rows: int  # with their repeats
    fed_rows: int
    tokens: int
    distinct_tokens: int
    rotation: Rotation | None = None
    folds_unseen: bool = False  # the weights have trained more than once, and not all of that was followed


class Batch(Event):
    """One call of the model. Outside training, `step` is the step before."""

    phase: Literal["train", "eval", "generate"]
    number: int = 0  # among the backward passes of its step, or the calls on its data set in one evaluation
    shape: Public[list[int]]
    digest: int | None = None  # a checksum of the inputs, and in an evaluation of the labels too
    source: int = NO_LOADER  # numbers the data sets
    rows: Public[list[int] | None] = None  # the DataLoader's indices
    # Of the model, as in `recorder.process.libraries.Traits`.
    traits: Public[list[str]] = field(default_factory=list)
    tokens: Private[Tokens | None] = None
    inputs: list[Input] = field(default_factory=list)
    samples: str | None = None  # packed records of `format.SAMPLE`
    loss: float | None = None  # that went into the backward pass, unscaled, or that the model returned
    # The keys are listed in docs/recording.md.
    details: Public[dict[str, bool | int | float | None]] = field(default_factory=dict)
    fingerprints: Private[dict[str, list[Any] | None] | None] = None  # the lists of `SamplePrints`
    given_labels: GivenLabels | None = None
    history: RowHistory | None = None
    answers: list[list[int]] | None = None  # a classifier's: a label, a prediction, and how often the two met
    classes: Private[list[list[int]] | None] = None  # the label and the prediction of its first samples
