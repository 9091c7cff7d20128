"""Colour and line width for the terminal. Watched processes import this, so rich is imported late."""

import textwrap
from dataclasses import dataclass
from typing import TextIO

WIDEST_LINE = 120
NARROWEST_LINE = 40
_RED, _GREEN, _YELLOW, _CYAN = "1;31", "1;32", "1;33", "1;36"  # in bold, as terminals number them
_ROLES = {
    "bold": "1",
    "dim": "2",
    "error": _RED,
    "warning": _YELLOW,
    "note": _CYAN,
    "findings": _RED,
    "clean": _GREEN,
    "undecided": _YELLOW,
    "costly": "1;4;31",  # red and underlined
}


@dataclass(frozen=True)
class Style:
    """The default suits a file or a pipe: no colour, and lines left whole for `grep`."""

    colour: bool = False
    width: int | None = None

    @classmethod
    def of(cls, stream: TextIO) -> "Style":
        from rich.console import Console

        console = Console(file=stream)
        width = max(NARROWEST_LINE, min(console.width, WIDEST_LINE))
        colour = console.color_system is not None and not console.no_color
        return cls(colour, width if stream.isatty() else None)

    def paint(self, text: str, role: str) -> str:
        return f"\x1b[{_ROLES[role]}m{text}\x1b[0m" if self.colour and text else text

    def fill(self, text: str, indent: str = "") -> str:
        """`text` behind `indent`, broken between words where the terminal is too narrow for it."""
        if self.width is None:
            return indent + text
        return textwrap.fill(
            text,
            self.width,
            initial_indent=indent,
            subsequent_indent=indent + "  ",
            break_long_words=False,
            break_on_hyphens=False,
        )


PLAIN = Style()
