"""Values as the cells of a table, and a table as lines of text."""

from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from trainwreck.report.text import plain

LONGEST_CELL = 120


def cell(value: Any, longest: int = LONGEST_CELL) -> str:
    """Long text keeps both ends, where special tokens go wrong."""
    text = "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    if len(text) > longest:
        text = f"{text[: longest // 2]} [...] {text[-longest // 2 :]}"
    return plain(text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(_padded, row, widths)).rstrip() for row in rows]


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
