"""Finds the data set rows in a sequence of tokens, however packing cut and joined them.

A whole row is found by its hash. A part of one is found by its anchors: runs of tokens whose hash happens to
be a multiple of some number, so that the same runs are chosen wherever the text was cut. No token is kept.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[Any]

RUN = 8  # tokens in an anchor
MAX_ANCHORS = 2_000_000
MAX_ROWS_PER_ANCHOR = 32  # an anchor in more rows than this is part of a template
MIN_MATCHED_SHARE = 0.5
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_NOT_FOUND = "these tokens are too few, or too common, to tell which row they are from"


class Span(NamedTuple):
    """Tokens `start` to `end` of a sequence. Spans leave no gap."""

    start: int
    end: int
    row: int | None
    note: str | None = None
    fragment: bool = False


class RowIndex:
    def __init__(self, chunks: Iterable[tuple[Tokens, Tokens]]) -> None:
        """Each chunk is the tokens of consecutive rows, joined, and those rows' lengths."""
        self._sparseness = 1
        row_hashes: list[Tokens] = []
        lengths: list[Tokens] = []
        anchors: list[tuple[Tokens, Tokens]] = []
        offset = count = 0
        for tokens, chunk_lengths in chunks:
            ends = np.cumsum(chunk_lengths)
            row_hashes.append(np.array([_hash(row) for row in np.split(tokens, ends[:-1])], np.int64))
            lengths.append(chunk_lengths)
            hashes, positions = self._anchors(tokens)
            inside_a_row = positions + RUN <= ends[ends.searchsorted(positions, "right")]
            hashes, positions = hashes[inside_a_row], positions[inside_a_row]
            anchors.append((hashes, positions + offset))
            offset, count = offset + len(tokens), count + len(hashes)
            while count > MAX_ANCHORS:
                self._sparseness *= 2
                anchors = [(h[self._chosen(h)], p[self._chosen(h)]) for h, p in anchors]
                count = sum(len(hashes) for hashes, _ in anchors)
        self._starts = np.concatenate([[0], np.cumsum(np.concatenate(lengths))])
        in_order = np.concatenate(row_hashes)
        self._row_hashes, self._rows = _sorted_by_key(in_order, np.arange(len(in_order)))
        self._hashes, self._positions = _sorted_by_key(*map(np.concatenate, zip(*anchors, strict=True)))

    def one_row(self, tokens: Tokens, cut_is_fragment: bool) -> Span:
        """The row of a sequence that is known to be a single document."""
        if whole := self._whole(tokens, 0, len(tokens)):
            return whole
        best = next(self._candidates(tokens), Span(0, 0, None, _NOT_FOUND))
        return Span(0, len(tokens), best.row, best.note, cut_is_fragment)

    def many_rows(self, tokens: Tokens) -> list[Span]:
        """The rows of a sequence that was joined with no mark between its documents."""
        taken: list[Span] = []
        for span in self._candidates(tokens):
            if all(span.end <= other.start or other.end <= span.start for other in taken):
                taken.append(span)
        taken.sort(key=lambda span: span.start)
        spans: list[Span] = []
        for following in [*taken, None]:
            start, end = spans[-1].end if spans else 0, following.start if following else len(tokens)
            if start < end:
                spans.append(self._gap(tokens, start, end, taken))
            spans += [following] if following else []
        return spans

    def _gap(self, tokens: Tokens, start: int, end: int, taken: list[Span]) -> Span:
        """Tokens too few to hold an anchor: a short row, or the end of a neighbour where rows are in order."""
        if whole := self._whole(tokens, start, end):
            return whole
        rows = [span.row for span in taken if span.row is not None]
        if len(rows) > 1 and rows == list(range(rows[0], rows[0] + len(rows))):
            row = rows[0] - 1 if start == 0 else rows[-1] + 1 if end == len(tokens) else -1
            if 0 <= row < len(self._rows) and end - start <= self._starts[row + 1] - self._starts[row]:
                return Span(start, end, row, "inferred from its neighbours", fragment=True)
        return Span(start, end, None, _NOT_FOUND, fragment=True)

    def _whole(self, tokens: Tokens, start: int, end: int) -> Span | None:
        key = _hash(tokens[start:end])
        first, last = self._row_hashes.searchsorted(key), self._row_hashes.searchsorted(key, "right")
        return Span(start, end, int(self._rows[first]), _twins(last - first - 1)) if last > first else None

    def _candidates(self, tokens: Tokens) -> Iterator[Span]:
        """Where rows could lie in the sequence, the best supported first."""
        hashes, places = self._anchors(tokens)
        first = self._hashes.searchsorted(hashes)
        hits = self._hashes.searchsorted(hashes, "right") - first
        in_template = hits > MAX_ROWS_PER_ANCHOR
        hits[in_template] = 0
        entries = np.repeat(first - np.cumsum(hits) + hits, hits) + np.arange(hits.sum())
        positions = self._positions[entries]
        rows = self._starts.searchsorted(positions, "right") - 1
        row_starts = np.repeat(places, hits) - (positions - self._starts[rows])
        keys, votes = np.unique((rows << 32) + (row_starts + 2**31), return_counts=True)
        rows, row_starts = keys >> 32, (keys & (2**32 - 1)) - 2**31
        row_ends = row_starts + self._starts[rows + 1] - self._starts[rows]
        starts, ends = np.maximum(row_starts, 0), np.minimum(row_ends, len(tokens))
        telling = places[~in_template]
        possible = np.maximum(telling.searchsorted(ends - RUN, "right") - telling.searchsorted(starts), 1)
        shares = np.minimum(votes / possible, 1)
        for i in np.lexsort((-votes, -shares)):
            if shares[i] < MIN_MATCHED_SHARE:
                break
            equals = (starts == starts[i]) & (ends == ends[i]) & (votes == votes[i])
            start, end = int(starts[i]), int(ends[i])
            cut = end - start < row_ends[i] - row_starts[i]
            exact = None if cut else self._whole(tokens, start, end)
            yield exact or Span(start, end, int(rows[i]), _twins(equals.sum() - 1), bool(cut))

    def _anchors(self, tokens: Tokens) -> tuple[Tokens, Tokens]:
        count = max(len(tokens) - RUN + 1, 0)
        wide = tokens.astype(np.uint64)
        hashes = np.zeros(count, np.uint64)
        for offset in range(RUN):
            hashes += wide[offset : offset + count] + np.uint64(1)
            hashes *= _MULTIPLIER
        places = np.flatnonzero(self._chosen(hashes))
        return hashes[places], places

    def _chosen(self, hashes: Tokens) -> Tokens:
        return (hashes >> np.uint64(40)) % np.uint64(self._sparseness) == 0


def _hash(row: Tokens) -> int:
    return hash(row.astype(np.int32).tobytes())


def _twins(count: Any) -> str | None:
    return f"{count} other row{'s hold' if count > 1 else ' holds'} the same tokens" if count else None


def _sorted_by_key(keys: Tokens, values: Tokens) -> tuple[Tokens, Tokens]:
    order = np.argsort(keys, kind="stable")
    return keys[order], values[order]
