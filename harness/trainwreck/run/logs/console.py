"""Console output: the dicts that Trainer prints, amid progress bars, colour codes and other ranks' lines."""

import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

import numpy as np

from trainwreck.run.logs.numbers import number
from trainwreck.run.logs.options import LogOptions
from trainwreck.run.logs.sheet import Bars, Sheet

CHUNK = 2**20  # characters
ESCAPE_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
PRINTED_DICT = re.compile(r"\{\s*+['\"][^{}]*+\}")
_PAIR = re.compile(r"""['"]([^'"\n]{1,200})['"]\s*:\s*['"]?([^,'"}\n]*)""")
_RANK = re.compile(r"\[(?:rank|default)[ _:]?(\d{1,6})\]", re.IGNORECASE)
# The pattern starts at the slash of `12/500 [01:02<`, which is much faster to search for than a digit.
_BAR = re.compile(r"/(\d{1,12}) \[((?:\d{1,6}:)?\d\d:\d\d)")
MAX_LINE = 2000  # characters of a labelled line, and of the text before a dict that may name its rank


class _Track:
    """The sightings of the progress bars that share a total."""

    def __init__(self) -> None:
        self.rows, self.positions = array("q"), array("q")  # a row is how many records had been printed
        self.longest = 0, ""  # the elapsed time as it is printed, after its length


def read_console(text: TextIO, options: LogOptions) -> Sheet:
    sheet, tracks = Sheet(), defaultdict[str, _Track](_Track)
    sheet.add_records(_records(text, tracks))
    if tracks:
        # Evaluation and data loading draw bars too, but training's runs for the longest.
        total = max(tracks, key=lambda total: (tracks[total].longest, len(tracks[total].rows)))
        sheet.settings["max_steps"] = int(total)
        sheet.bars = _bars(tracks[total], sheet.size)
    return sheet


def _records(text: TextIO, tracks: dict[str, _Track]) -> Iterator[dict[str, Any]]:
    count, copies, first_rank = 0, 0, None
    held: dict[str, Any] = {}  # the newest record, which the next may only echo
    for chunk in _chunks(text):
        matches = list(PRINTED_DICT.finditer(chunk))
        printed, ranked = [match[0] for match in matches], _RANK.search(chunk)
        copies = copies or _copies_of_each([one for one in printed if "loss" in one])
        seen, end = Counter[str](), 0
        for match, record in zip(matches, _parse_all(printed), strict=True):
            between, end = chunk[end : match.start()], match.end()
            _note_bars(between, count, tracks)
            if ranked and (rank := _RANK.search(between[-MAX_LINE:].rpartition("\n")[2])):
                first_rank = first_rank or rank[1]
                if rank[1] != first_rank:
                    continue
            elif copies > 1:
                seen[match[0]] += 1
                if seen[match[0]] % copies != 1:
                    continue
            if _is_echo(record, held):
                held = record | held
                continue
            if count:
                yield held
            count, held = count + 1, record
        _note_bars(chunk[end:], count, tracks)
    if count:
        yield held


def _is_echo(record: dict[str, Any], before: dict[str, Any]) -> bool:
    """A callback, such as LLaMA-Factory's, prints each record a second time with other keys."""
    if record.keys() == before.keys() or "loss" not in record or "epoch" not in record:
        return False
    pairs = ((number(record[name]), number(before.get(name))) for name in ("loss", "epoch"))
    return all(
        ours is not None and theirs is not None and math.isclose(ours, theirs, rel_tol=1e-3, abs_tol=slack)
        for (ours, theirs), slack in zip(pairs, (0, 0.005), strict=True)
    )


def _chunks(text: TextIO) -> Iterator[str]:
    """The text without colour codes, in pieces that do not split a dict."""
    rest = ""
    while piece := text.read(CHUNK) + text.readline():
        chunk = ESCAPE_CODE.sub("", rest + piece)
        for quote in _CURLY_QUOTES:
            chunk = chunk.replace(quote, "'")
        opened = chunk.rfind("{", max(chunk.rfind("}"), len(chunk) - CHUNK, 0))
        chunk, rest = (chunk, "") if opened < 0 else (chunk[:opened], chunk[opened:])
        yield chunk


def _copies_of_each(printed: list[str]) -> int:
    """How many processes print each record. 0 while too few records have been seen to tell."""
    counts = Counter(printed)
    if len(counts) < 3:
        return 0
    return Counter(counts.values()).most_common(1)[0][0]


def _parse_all(printed: list[str]) -> list[dict[str, Any]]:
    """In one call where all are sound, which is quicker."""
    with suppress(ValueError, RecursionError):
        records = json.loads(f"[{','.join(printed)}]".replace("'", '"'))
        if len(records) == len(printed):
            return records
    return list(map(parse_printed, printed))


def parse_printed(printed: str) -> dict[str, Any]:
    try:
        return json.loads(printed.replace("'", '"'))
    except (ValueError, RecursionError):
        return dict(_PAIR.findall(printed))


def _note_bars(text: str, row: int, tracks: dict[str, _Track]) -> None:
    for bar in _BAR.finditer(text):
        slash = bar.start()
        before = text[slash - 12 if slash > 12 else 0 : slash]
        if not (position := before[len(before.rstrip("0123456789")) :]):
            continue
        total, elapsed = bar.groups()
        track = tracks[total]
        track.rows.append(row)
        track.positions.append(int(position))
        if (clock := (len(elapsed), elapsed)) > track.longest:
            track.longest = clock


def _bars(track: _Track, size: int) -> Bars:
    positions = np.array(track.positions, dtype=np.float64)
    padded = np.r_[math.nan, positions, math.nan]
    seen = np.searchsorted(np.array(track.rows), np.arange(size), side="right")
    moved = positions[positions > 0]
    return Bars(padded[seen], padded[seen + 1], int(moved[0]) if len(moved) else 0, int(positions.max()))
