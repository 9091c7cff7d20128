"""The data that reaches the model, and what its labels teach."""

from typing import ClassVar, Literal

from trainwreck.run.records.base import Event, Fields, Private, Public
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.data import Data
from trainwreck.run.records.probe import Probe


class Labels(Event, derived_from=Batch):
    """Counts over one step's micro-batches, at the first steps and then ever more sparsely."""

    causal: bool  # by transformers' word
    library_model: bool  # it is one of transformers'
    generative: bool
    to_decoder: bool
    has_stop: bool  # the tokenizer has an EOS
    adds_bos: bool  # the tokenizer puts BOS before a text

    # The inputs. All are 0 where the model is fed no tokens, as a speech model's encoder is.
    rows: int
    tokens: int
    with_bos: int
    double_bos: int
    unknown_tokens: int
    unmasked_padding: int  # pad tokens that the mask leaves where text can attend to them

    targets: int
    padding_targets: int
    compared: int  # targets that were compared with the inputs. Of those:
    same: int  # equal to the input at their position
    next: int  # to the following one
    later: int  # to the one after that

    taught_rows: int  # rows that have a target. Of those:
    lengths: Public[list[int]]
    stop_targets: int  # are taught to stop
    masked_eos: int  # hold an EOS that is no target
    ends_in_masked_eos: int
    prompted: int  # start with a masked prompt
    one_target: int
    unknown_targets: int = 0  # are taught to write the unknown token
    doubled_start: int = 0  # have the decoder's start token as their first target

    masked_inputs: int = 0  # positions with a target whose input is the mask token
    mask_targets: int = 0  # of those, the ones whose target is the mask token too


class Collation(Event, derived_from=Batch, parts=("labels",)):
    """The labels that one batch's rows brought to the collator, and those that the model was fed."""

    rows: int
    tokens: int
    own: int  # places where a row's labels are not its inputs
    masked: int  # those of them that are -100
    fed_labels: int
    fed_copies: int  # those of them that equal the inputs


class DataOrder(Event, stored_in=Data):
    """Whether the sampler drew its first rows out of order."""

    shuffled: bool


class DataShift(Event, stored_in=Data, parts=("data-order",)):
    """How far the histogram of the batches' tokens or classes moved, for at least two steps and a dozen samples.

    One is written wherever that is among the largest moves so far, however small.
    """

    began: int
    of: Literal["tokens", "classes"]
    # The least of those steps' from the steps before: 0 for the same mix, 1 for nothing in common.
    distance: float
    usual: float  # the median distance of the steps before
    streamed: bool


class DroppedRows(Event, stored_in=Data):
    """Rows that SFTTrainer dropped before training, since they had no label within `max_length`."""

    columns: ClassVar = {"rows_in": "given", "rows_out": "kept"}

    given: int
    kept: int
    max_length: int
    rows: Public[list[int]]  # the first that were dropped
    longest: int  # of those

    def __post_init__(self) -> None:
        if self.kept >= self.given or not self.rows:
            raise ValueError("no row was dropped")


class Formatter(Event, stored_in=Data):
    """Whether the text that a `formatting_func` writes is in the tokens of a data set's first rows."""

    pretokenized: bool  # otherwise trl had only the formatter's text to tokenize, and no row is compared
    rows: int
    without_format: int
    formatted: Private[str | None] = None  # an example, but not under --no-text
    fed: Private[str | None] = None


class OutputRow(Fields):
    """A special token's row. Distances are shares of a usual row's distance to the mean."""

    id: int
    name: Private[str | None]  # not under --no-text
    targets: int
    to_nearest: float
    to_mean: float
    to_zero: float


class OutputRows(Event, stored_in=Probe):
    """The output head of a model that predicts tokens and, if it is frozen, the special tokens' rows in it."""

    columns: ClassVar = {"module": "module"}

    frozen: bool
    module: Public[str | None]
    tokens: list[OutputRow]


class RankBatch(Event, derived_from=Batch, parts=("shards",)):
    """The first batch of one of the first steps, on one of several ranks."""

    digest: int
    data_parallel: bool  # the ranks should differ


class Split(Fields):
    by: Public[str]  # a sampler's or a stream's class
    parts: int
    by_accelerate: bool


class Loader(Event, stored_in=Data, parts=("shards",)):
    """How one of several ranks gets its share of the data."""

    columns: ClassVar = {"rows_in": "rows"}

    splits: list[Split]  # outermost first
    rows: int | None  # the data set's length
    digest: int | None  # of a few rows, where they can be read without running the user's code


class Epochs(Event, stored_in=Data):
    """Of a sampler that shuffles by the number that `set_epoch` gives it, once its second epoch has begun."""

    same_order: bool
