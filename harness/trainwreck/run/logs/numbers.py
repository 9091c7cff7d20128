"""Numbers as logs and spreadsheets spell them."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trainwreck.errors import InputError
from trainwreck.run.model import Floats, Ints

_WRAPPED = re.compile(r"[\w.]+\(([^,()]+)")  # np.float64(1.5), tensor(1.5, device='cuda:0')
_OF_TOTAL = re.compile(r"(\d+) ?/ ?\d+")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_COMMA_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+")
_DOT_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+")
_NOT_FINITE = {"nan(ind)": math.nan, "#num!": math.nan, ".nan": math.nan, ".inf": math.inf, "∞": math.inf}
GAPS = frozenset({"", "-", "--", "\u2013", "\u2014", "no log", "n/a", "na", "none", "null"})
_DIGIT = re.compile(r"\d")


def number(cell: Any, decimal: str = ".") -> float | None:
    """None for a gap: an empty cell, `No log`, null, or any other text."""
    if not isinstance(cell, str):
        try:
            return float(cell) if type(cell) in (int, float) else None
        except OverflowError:
            return math.inf
    if not cell:
        return None
    try:
        return float(_with_decimal_point(cell, decimal))
    except ValueError:
        return _untidy_number(cell, decimal)


def numbers(cells: Sequence[Any], decimal: str = ".") -> tuple[Ints, Floats]:
    """The places of a column's numbers, and the numbers."""
    if decimal == ".":
        try:
            return np.arange(len(cells)), np.array(list(map(float, cells)))
        except (TypeError, ValueError, OverflowError):
            pass
    places = [place for place, cell in enumerate(cells) if cell is not None and cell != ""]
    found = {place: value for place in places if (value := number(cells[place], decimal)) is not None}
    return np.array(list(found), dtype=np.int64), np.array(list(found.values()), dtype=np.float64)


def first_unreadable(cells: Iterable[Any], decimal: str) -> str | None:
    texts = (cell.strip() for cell in cells if isinstance(cell, str))
    return next((text for text in texts if text.lower() not in GAPS and number(text, decimal) is None), None)


def decimal_mark(cells: Iterable[str], separator: str) -> str | None:
    """The mark that a table's measurements use. None while they are all whole numbers."""
    doubtful = None
    for cell in map(str.strip, cells):
        if not _DIGIT.search(cell):
            continue
        if _COMMA_THOUSANDS.fullmatch(cell) or _DOT_THOUSANDS.fullmatch(cell):
            doubtful = doubtful or cell
        elif (last := max(cell.rfind("."), cell.rfind(","))) >= 0:
            return cell[last]
    if doubtful is None or "." in doubtful:
        return doubtful and "."
    if separator == ";":  # spreadsheets use it because the comma is taken
        return ","
    raise InputError(
        f"is ambiguous: the comma in {doubtful!r} may be a decimal mark or may group thousands. "
        "Say which with --decimal , or --decimal ."
    )


def _with_decimal_point(cell: str, decimal: str) -> str:
    if decimal == "." or ("," not in cell and not _DOT_THOUSANDS.fullmatch(cell.strip())):
        return cell
    return cell.replace(".", "").replace(",", ".")


def _untidy_number(cell: str, decimal: str) -> float | None:
    text = unicodedata.normalize("NFKC", cell).strip().strip("*`'\"=\u200b\ufeff")
    text = _SPACED_THOUSANDS.sub("", text).replace("\u2212", "-").lower()
    if text.lstrip("+-") in _NOT_FINITE:
        return _NOT_FINITE[text.lstrip("+-")]
    if inner := _WRAPPED.match(text) or _OF_TOTAL.fullmatch(text):
        text = inner[1]
    if decimal == "." and "," in text:
        grouped = _COMMA_THOUSANDS.fullmatch(text.partition(".")[0])
        text = text.replace(",", "" if grouped else ".")
    try:
        return float(_with_decimal_point(text, decimal))
    except ValueError:
        return None
