"""What one row and one sample have in common. Both are compared in their squeezed form."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

GRAM = 20  # characters in a row that make a match worth a look: about four words
EDGE = 40  # room for special tokens at either end of a sample
LONG_MATCH = 64  # characters in a row that unrelated texts do not share by chance
MOSTLY = 0.8
_ACCENTS = re.compile("[\u0300-\u036f]")

Span = tuple[int, int]
Piece = tuple[int, int, int]  # its start in a field, its start in the sample, its length


@dataclass(frozen=True)
class Overlap:
    spans: tuple[Span, ...]  # of the sample
    row_length: int
    has_field: bool  # a field is there whole, or up to the place where the sample was cut

    @property
    def length(self) -> int:
        return sum(end - start for start, end in self.spans)


def squeeze(text: str) -> str:
    """`text` without what tokenizers and scripts change on the way: white space, case and accents."""
    if not text.isascii():
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return "".join(text.casefold().split())


def probes(field: str) -> list[int]:
    """Where to take grams from. A row that was cut still has its first or its last one in the sample."""
    last = len(field) - GRAM
    return [*range(0, last, GRAM), last] if last >= 0 else []


def overlap(fields: Sequence[str], sample: str) -> Overlap:
    whole = [field for field in fields if field in sample]
    spans: list[Span] = []
    has_field = any(len(field) >= GRAM for field in whole)
    for field in fields:
        if field not in whole:
            pieces = _pieces(field, sample)
            accounted = _accounts_for(field, pieces, sample)
            spans += [(start, start + size) for _, start, size in pieces if accounted or size >= LONG_MATCH]
            has_field |= accounted
    # Joined rows repeat their roles and prompts. A row's own copy is the one nearest to what is unique in it.
    for field in sorted(whole, key=lambda field: (sample.count(field) > 1, -len(field))):
        start = _nearest(field, sample, spans)
        spans.append((start, start + len(field)))
    return Overlap(_merged(spans), sum(map(len, fields)), has_field)


def _pieces(field: str, sample: str) -> list[Piece]:
    """Stretches of `field` that `sample` holds too."""
    found: list[Piece] = []
    for probe in probes(field):
        gram = field[probe : probe + GRAM]
        if any(sample.startswith(gram, start + probe - origin, start + n) for origin, start, n in found[-1:]):
            continue
        at = sample.find(gram)
        if at >= 0:
            reach = min(probe, at)
            before = _agreement(field[probe - reach : probe][::-1], sample[at - reach : at][::-1])
            after = _agreement(field[probe : probe + len(sample)], sample[at:])
            found.append((probe - before, at - before, before + after))
    pieces: list[Piece] = []
    for origin, start, length in sorted(found, key=lambda piece: -piece[2]):
        shared = (min(origin + length, other + size) - max(origin, other) for other, _, size in pieces)
        if max(shared, default=0) < GRAM / 2:
            pieces.append((origin, start, length))
    return pieces


def _agreement(one: str, other: str) -> int:
    """For how many characters two texts run alike."""
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))


def _accounts_for(field: str, pieces: Sequence[Piece], sample: str) -> bool:
    if sum(length for _, _, length in pieces) >= MOSTLY * min(len(field), len(sample)):
        return True
    return any(
        (origin == 0 and start + length >= len(sample) - EDGE)
        or (origin + length == len(field) and start <= EDGE)
        for origin, start, length in pieces
    )


def _nearest(field: str, sample: str, spans: Sequence[Span]) -> int:
    if not spans:
        return sample.find(field)
    first, last = min(start for start, _ in spans), max(end for _, end in spans)
    after, before = sample.find(field, first), sample.rfind(field, 0, first + len(field))
    starts = [start for start in (before, after) if start >= 0]
    return min(starts, key=lambda start: max(first - start - len(field), start - last))


def _merged(spans: Sequence[Span]) -> tuple[Span, ...]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return tuple(merged)
