"""Shares a sample's loss out among the rows of the data file that it was made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainwreck.analysis.sources.overlap import squeeze
from trainwreck.analysis.sources.rows import read_rows
from trainwreck.analysis.sources.search import Match, find_rows
from trainwreck.analysis.step_samples import is_costly
from trainwreck.run.samples import Sample, Token

DRIFT = 16  # characters that tokens holding part of a character each may leave unaccounted for


@dataclass(frozen=True)
class Source:
    """A row of the data file that a sample holds, whole or in part."""

    row: int
    line: int | None
    part: float  # of the row's text, how much is in the sample
    tokens: int
    costly_tokens: int
    loss: float | None  # mean over its tokens whose loss was measured
    same_as: list[int]  # other rows that fit just as well


def find_sources(samples: Sequence[Sample], path: Path, costly_above: float) -> list[list[Source]]:
    """For each sample its rows: first the one with the most costly tokens, then by loss."""
    matches = find_rows([sample.text or "" for sample in samples], read_rows(path))
    return [_sources(sample, found, costly_above) for sample, found in zip(samples, matches, strict=True)]


def _sources(sample: Sample, matches: Sequence[Match], costly_above: float) -> list[Source]:
    placed = list(zip(_offsets(sample), sample.tokens, strict=True))
    sources = [_source(match, placed, costly_above) for match in matches]
    return sorted(sources, key=lambda source: (-source.costly_tokens, -(source.loss or 0)))


def _source(match: Match, placed: Sequence[tuple[int, Token]], costly_above: float) -> Source:
    tokens = [token for start, end in match.overlap.spans for at, token in placed if start <= at < end]
    losses = [token.loss for token in tokens if token.supervised and token.loss is not None]
    return Source(
        row=match.row,
        line=match.line,
        part=min(1.0, match.overlap.length / match.overlap.row_length),
        tokens=len(tokens),
        costly_tokens=sum(is_costly(token, costly_above) for token in tokens),
        loss=sum(losses) / len(losses) if losses else None,
        same_as=match.twins,
    )


def _offsets(sample: Sample) -> list[int]:
    """Where each token starts in the squeezed text. Decoded alone, tokens need not add up to the text."""
    text = squeeze(sample.text or "")
    offsets, cursor, slack = [], 0, 0
    for token in sample.tokens:
        piece = squeeze(token.text)
        at = text.find(piece, cursor, cursor + slack + len(piece))
        offsets.append(max(at, cursor))
        if at < 0:
            slack += DRIFT
        elif piece:
            cursor, slack = at + len(piece), 0
    return offsets
