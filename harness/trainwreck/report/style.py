"""Colour and line width for the terminal."""

import textwrap
from dataclasses import dataclass
from typing import TextIO

import rich.style
from rich.console import Console

WIDEST_LINE = 120
NARROWEST_LINE = 40
_ROLES = {
    "bold": "bold",
    "dim": "dim",
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "findings": "bold red",
    "clean": "bold green",
    "undecided": "bold yellow",
    "costly": "bold underline red",
}


@dataclass(frozen=True)
class Style:
    """The default suits a file or a pipe: no colour, and lines left whole for `grep`."""

    colour: bool = False
    width: int | None = None

    @classmethod
    def of(cls, stream: TextIO) -> "Style":
        console = Console(file=stream)
        width = max(NARROWEST_LINE, min(console.width, WIDEST_LINE))
        return cls(
            console.color_system is not None and not console.no_color, width if stream.isatty() else None
        )

    def paint(self, text: str, role: str) -> str:
        return rich.style.Style.parse(_ROLES[role]).render(text) if self.colour else text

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
