"""The training set as a whole."""

from typing import ClassVar, Literal

from trainwreck.run.records.base import Event, Fields, Private
from trainwreck.run.records.data import Data


class RepeatedAnswer(Fields):
    rows: int  # with different prompts
    tokens: int
    first_row: int | None
    text: Private[str | None]  # None under --no-text, or with no tokenizer
    # Where it first stands in a data file that the script read.
    file: Private[str | None] = None
    line: int | None = None


class DatasetCounts(Event, kind="data", stored_in=Data):
    """Counts over distinct rows, as the model gets them. A later one replaces an earlier one. Only rank 0 writes it.

    A row's answer is its labels, from the start of the last turn of a chat.
    """

    columns: ClassVar = {"rows_out": "rows"}

    # The whole data set, as much as time allowed, or what was trained on.
    scope: Literal["all", "sampled", "fed"]
    rows: int
    one_in: int = 1  # of the different rows that were fed, a random one in this many was counted
    duplicates: int  # further rows that repeat one of those, token for token. Not counted in what was fed
    without_labels: int
    with_prompt: int  # rows with some tokens that are no labels, or with a chat's turns
    median_length: int
    longest: int  # of an encoder-decoder, both are of the target
    cut: int  # rows of that length whose labels run to the end, and do not end in a special token
    shorter: int  # rows with labels
    shorter_ended: int  # those of them that do end in one
    unique_answers: int  # that only one row has
    commonest: RepeatedAnswer | None
    batches: int  # that were fed
    repeated_batches: int  # those that are equal to one of the few before them
