"""One pass over a data file that finds the rows of which each sample is made.

A row is nominated for a sample where they share a gram or a whole field. What many rows share (a system
prompt, a template) soon stops nominating, which bounds time and memory however long the file is. At the end,
each sample is covered by the rows that explain most of it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from trainwreck.analysis.sources.overlap import (
    GRAM,
    LONG_MATCH,
    MOSTLY,
    Overlap,
    Span,
    overlap,
    probes,
    squeeze,
)
from trainwreck.analysis.sources.rows import Row

COMMON = 20  # rows that share something before it counts as boilerplate
SHORTEST_ROW = 6
LARGE_PART = 1 / 3

Mask = NDArray[np.bool_]


@dataclass
class Match:
    """A row that a sample holds, and the later rows that fit it just as well."""

    row: int
    line: int | None
    overlap: Overlap
    twins: list[int] = field(default_factory=list)


def find_rows(texts: Sequence[str], rows: Iterable[Row]) -> list[list[Match]]:
    """For each text, its rows. Their spans count the characters of `squeeze(text)`."""
    samples = [squeeze(text) for text in texts]
    index = _Index(samples)
    candidates: list[dict[Overlap, Match]] = [{} for _ in samples]
    for row in rows:
        fields = [squeezed for text in row.fields if (squeezed := squeeze(text))]
        for number in index.nominate(fields):
            found = overlap(fields, samples[number])
            if found not in candidates[number]:
                candidates[number][found] = Match(row.index, row.line, found)
            elif len(candidates[number][found].twins) < COMMON:
                candidates[number][found].twins.append(row.index)
    return [
        _cover(list(matches.values()), index.boilerplate(sample))
        for sample, matches in zip(samples, candidates, strict=True)
    ]


class _Index:
    def __init__(self, samples: Sequence[str]) -> None:
        self._samples = samples
        self._joined = " ".join(samples)
        self._holders: dict[str, list[int]] = defaultdict(list)
        for number, sample in enumerate(samples):
            for gram in {sample[at : at + GRAM] for at in range(len(sample) - GRAM + 1)}:
                self._holders[gram].append(number)
        self._uses: Counter[str | tuple[str, ...]] = Counter()
        self._is_held = lru_cache(maxsize=1024)(self._joined.__contains__)

    def nominate(self, fields: Sequence[str]) -> set[int]:
        """The samples with which a row shares something that is not yet common."""
        nominated: set[int] = set()
        whole = []
        for text in fields:
            grams = {text[at : at + GRAM] for at in probes(text)}
            shared = [gram for gram in grams if gram in self._holders]
            for gram in shared:
                if self._is_fresh(gram):
                    nominated.update(self._holders[gram])
            if len(shared) == len(grams) and len(text) <= len(self._joined) and self._is_held(text):
                whole.append(text)
        if sum(map(len, whole)) >= SHORTEST_ROW and self._is_fresh(tuple(whole)):
            longest = max(whole, key=len)
            nominated.update(number for number, sample in enumerate(self._samples) if longest in sample)
        return nominated

    def boilerplate(self, sample: str) -> Mask:
        starts = (at for at in range(len(sample)) if self._uses[sample[at : at + GRAM]] > COMMON)
        return _mask([(at, at + GRAM) for at in starts], len(sample))

    def _is_fresh(self, shared: str | tuple[str, ...]) -> bool:
        self._uses[shared] += 1
        return self._uses[shared] <= COMMON


def _cover(candidates: Sequence[Match], boilerplate: Mask) -> list[Match]:
    """Picks the row that explains most of what is left, until none explains enough."""
    masks = [(match, _mask(match.overlap.spans, len(boilerplate))) for match in candidates]
    masks = [(match, mask) for match, mask in masks if _is_credible(match.overlap, mask, boilerplate)]
    unexplained = np.ones(len(boilerplate), dtype=bool)
    chosen = []
    while masks:
        gains = [(int(np.count_nonzero(mask & unexplained)), match, mask) for match, mask in masks]
        gains = [
            (gain, match, mask) for gain, match, mask in gains if gain >= min(GRAM, match.overlap.length)
        ]
        if not gains:
            break
        _, best, mask = max(gains, key=lambda item: (item[0], -item[1].overlap.row_length))
        # Rows that differ only in what the sample lacks, such as an id or a part that was cut off.
        equals = [match for match in candidates if match.overlap.spans == best.overlap.spans]
        twins = sorted({row for match in equals for row in (match.row, *match.twins)} - {best.row})
        chosen.append(Match(best.row, best.line, best.overlap, twins[:COMMON]))
        unexplained &= ~mask
        masks = [(match, mask) for _, match, mask in gains if match is not best]
    return chosen


def _is_credible(found: Overlap, mask: Mask, boilerplate: Mask) -> bool:
    distinctive = np.count_nonzero(mask & ~boilerplate)
    return bool(
        found.length >= max(SHORTEST_ROW, MOSTLY * min(found.row_length, len(mask)))
        or distinctive >= max(SHORTEST_ROW, min(LONG_MATCH, LARGE_PART * len(mask)))
        or (found.has_field and distinctive >= GRAM)
    )


def _mask(spans: Iterable[Span], length: int) -> Mask:
    mask = np.zeros(length, dtype=bool)
    for start, end in spans:
        mask[start:end] = True
    return mask
