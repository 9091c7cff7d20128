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

from trainwreck.analysis.sources.overlap import GRAM, LONG_MATCH, MOSTLY, Overlap, overlap, probes, squeeze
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
        _cover(list(matches.values()), index.distinctive(sample))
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

    def distinctive(self, sample: str) -> Mask:
        """The characters that are no boilerplate."""
        mask = np.ones(len(sample), dtype=bool)
        for at in range(len(sample)):
            if self._uses[sample[at : at + GRAM]] > COMMON:
                mask[at : at + GRAM] = False
        return mask

    def _is_fresh(self, shared: str | tuple[str, ...]) -> bool:
        self._uses[shared] += 1
        return self._uses[shared] <= COMMON


def _cover(candidates: Sequence[Match], distinctive: Mask) -> list[Match]:
    """Picks the row that explains most of what is left, until none explains enough."""
    left = [match for match in candidates if _is_credible(match.overlap, distinctive)]
    unexplained, chosen = np.ones_like(distinctive), []
    while left:
        best = max(left, key=lambda match: (_held(match.overlap, unexplained), -match.overlap.row_length))
        # Rows that differ only in what the sample lacks, such as an id or a part that was cut off.
        equals = [match for match in candidates if match.overlap.spans == best.overlap.spans]
        twins = sorted({row for match in equals for row in (match.row, *match.twins)} - {best.row})
        chosen.append(Match(best.row, best.line, best.overlap, twins[:COMMON]))
        for start, end in best.overlap.spans:
            unexplained[start:end] = False
        left = [one for one in left if _held(one.overlap, unexplained) >= min(GRAM, one.overlap.length)]
    return chosen


def _is_credible(found: Overlap, distinctive: Mask) -> bool:
    own, size = _held(found, distinctive), len(distinctive)
    return (
        found.length >= max(SHORTEST_ROW, MOSTLY * min(found.row_length, size))
        or own >= max(SHORTEST_ROW, min(LONG_MATCH, LARGE_PART * size))
        or (found.has_field and own >= GRAM)
    )


def _held(found: Overlap, characters: Mask) -> int:
    """How many of these characters of the sample the row holds."""
    return sum(int(np.count_nonzero(characters[start:end])) for start, end in found.spans)
