"""Values as the cells of a table, and a table as lines of text."""

from collections.abc import Mapping, Sequence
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


def setting_text(value: Any) -> str:
    """Whole, however long it is. A mapping counts values by their dtype."""
    if isinstance(value, Mapping):
        value = [f"{count} in {dtype}" for dtype, count in value.items()]
    if isinstance(value, list | tuple):
        return ", ".join(map(setting_text, value)) or "none"
    return plain(str(float(f"{value:.10g}") if isinstance(value, float) else value))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(_padded, row, widths)).rstrip() for row in rows]


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
