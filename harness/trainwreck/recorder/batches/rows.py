"""Says which row of the user's data set each document of a batch is."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import pairwise
from threading import Thread

import numpy as np

from trainwreck.recorder.batches.draws import Draw
from trainwreck.recorder.batches.row_index import RowIndex, Span, Tokens
from trainwreck.run import format

INDEX_PATIENCE_SECONDS = 2.0  # how long the first step waits for the index; later steps do not
STREAMED = "the data is streamed, so it has no row numbers"
_NO_INDICES = "the sampler gave no row numbers, or the collator changed their order"


class DrawnRows:
    """The loader's indices are the user's rows: nothing filtered, shuffled or packed them on the way."""

    def __init__(self, paired: bool = False) -> None:
        self._paired = paired  # each row is fed twice, as its chosen and its rejected answer

    def spans(self, documents: Sequence[Tokens], draw: Draw | None) -> list[list[Span]]:
        if draw is None:
            return unknown_rows(documents, "the batch did not come from a DataLoader as it is")
        if draw.rows is None and draw.indices is not None:
            return unknown_rows(documents, "the collator changed the order of the rows")
        if draw.rows is None:
            return unknown_rows(documents, STREAMED if draw.is_streamed else _NO_INDICES)
        rows = draw.rows * 2 if self._paired and len(documents) == 2 * len(draw.rows) else draw.rows
        if len(documents) == format.kept_sequences(len(rows)):
            rows = rows[: len(documents)]
        if len(rows) != len(documents):
            return unknown_rows(documents, "the collator joined, split or dropped rows")
        return [[Span(0, len(tokens), row)] for tokens, row in zip(documents, rows, strict=True)]


class MatchedRows:
    """The trainer moved the rows about, so they are found by their tokens."""

    def __init__(self, chunks: Iterator[tuple[Tokens, Tokens]], packing: str | None, paired: bool) -> None:
        self._packing, self._paired = packing, paired
        self._patience = INDEX_PATIENCE_SECONDS
        self._index: Future[RowIndex] = Future()
        Thread(target=self._build, args=(chunks,), name="trainwreck-rows", daemon=True).start()

    def _build(self, chunks: Iterator[tuple[Tokens, Tokens]]) -> None:
        try:
            self._index.set_result(RowIndex(chunks))
        except Exception as error:
            self._index.set_exception(error)

    def spans(self, documents: Sequence[Tokens], draw: Draw | None) -> list[list[Span]]:
        if not self._index.done():
            patience, self._patience = self._patience, 0
            if not wait([self._index], patience).done:
                return unknown_rows(documents, "the index of rows was still being built at this step")
        index = self._index.result()
        if self._packing == "wrapped":
            return [index.many_rows(tokens) for tokens in documents]
        found = [index.one_row(tokens, self._packing == "bfd_split") for tokens in documents]
        if self._paired:
            chosen = found[: len(found) // 2] * 2
            found = [Span(0, len(tokens), s.row, s.note) for tokens, s in zip(documents, chosen, strict=True)]
        return [[span] for span in found]


class UnknownRows:
    def __init__(self, why: str, separator: int | None = None) -> None:
        self._why, self._separator = why, separator

    def spans(self, documents: Sequence[Tokens], draw: Draw | None) -> list[list[Span]]:
        if self._separator is None:
            return unknown_rows(documents, self._why)
        return [self._split(tokens) for tokens in documents]

    def _split(self, tokens: Tokens) -> list[Span]:
        cuts = [0, *(np.flatnonzero(tokens[:-1] == self._separator) + 1).tolist(), len(tokens)]
        return [Span(start, end, None, self._why, fragment=True) for start, end in pairwise(cuts)]


Rows = DrawnRows | MatchedRows | UnknownRows


def unknown_rows(documents: Sequence[Tokens], why: str) -> list[list[Span]]:
    lengths = list(map(len, documents))
    by_length = {length: [Span(0, length, None, why)] for length in set(lengths)}
    return list(map(by_length.__getitem__, lengths))
