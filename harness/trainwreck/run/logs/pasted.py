"""Turns a table that was saved as HTML, drawn in a terminal or pasted into plain lines, one for each row."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from io import StringIO
from itertools import chain
from typing import TextIO

from trainwreck.errors import InputError
from trainwreck.run.logs.console import ESCAPE_CODE

MAX_HEADER = 2**20  # characters
MAX_COLSPAN = 100
_HTML_TABLE = re.compile(r"<t[dh][ >]", re.IGNORECASE)
_BOX_RULE = re.compile("[\u2502\u2503]")
_QUOTE_MARK = re.compile(r"^(?:> ?)+", re.MULTILINE)
_UNSEEN = ("script", "style")
_ENDS_A_ROW = ("tr", "table", "thead", "tbody", "tfoot")
_CELL = r"(?:no log|nan|-?\d[\d.,]{0,30}(?:e[-+]?\d+)?)(?!\S)"
_CELLS = re.compile(_CELL, re.IGNORECASE)
_ONE_LINE = re.compile(
    rf"\b(step|epoch) +(training loss)(?: +(validation loss))?((?: +{_CELL})++)", re.IGNORECASE
)
_CELL_A_LINE = re.compile(
    rf"^((?:step|epoch)\s*\n(?:(?!{_CELL})[a-z][^\n]{{0,60}}\n\s*+){{1,40}}+)((?:{_CELL}[ \t]*(?:\n\s*+|\Z))++)",
    re.IGNORECASE | re.MULTILINE,
)


def plain_lines(text: TextIO) -> Iterator[str]:
    head = text.read(MAX_HEADER) + text.readline()
    if _HTML_TABLE.search(head):
        return StringIO(with_tables_as_text(head + text.read()))
    if len(head) < MAX_HEADER:  # short enough to have been pasted
        head = _reflowed(_QUOTE_MARK.sub("", head))
    lines = chain(re.findall(r"[^\n]*\n|[^\n]+", head), text)
    if ESCAPE_CODE.search(head) or _BOX_RULE.search(head):
        return (_BOX_RULE.sub("|", ESCAPE_CODE.sub("", line)) for line in lines)
    return lines


def _reflowed(text: str) -> str:
    """Gives its rows back to a notebook's table that was pasted as one line, or as one cell a line."""
    text = _ONE_LINE.sub(lambda found: _table([name for name in found.groups()[:3] if name], found[4]), text)
    return _CELL_A_LINE.sub(lambda found: _table(re.split(r"\s*\n\s*", found[1].strip()), found[2]), text)


def _table(names: list[str], body: str) -> str:
    cells = [*names, *_CELLS.findall(body)]
    rows = (cells[at : at + len(names)] for at in range(0, len(cells), len(names)))
    return "\n" + "".join("\t".join(row) + "\n" for row in rows)


def with_tables_as_text(page: str) -> str:
    """The text outside the tables stays as it is. A row that is cut off within a cell is left out."""
    parser = _Tables()
    ending = "</tr>" if page.rstrip()[-5:].lower() == "</td>" else "\n"
    try:
        parser.feed(page + ending)  # never closed: it holds half a tag at most
    except ValueError as error:
        raise InputError("holds HTML with a character reference of thousands of digits.") from error
    return "".join(parser.text)


class _Tables(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.text: list[str] = []
        self._row: list[list[str]] = []  # the pieces of each cell
        self._sink = self.text

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in ("td", "th"):
            self._sink = []
            span = dict(attrs).get("colspan") or ""
            columns = min(int(span[:4]), MAX_COLSPAN) if span.isdecimal() else 1
            self._row += [self._sink, *[[]] * (columns - 1)]
        elif tag in _UNSEEN:
            self._sink = []
        elif tag == "br":
            self._sink.append("\n")
        elif tag in _ENDS_A_ROW:  # HTML lets a page leave out the end tags of cells and rows
            self._end_row()

    def handle_endtag(self, tag: str) -> None:
        if tag in _ENDS_A_ROW:
            self._end_row()
        elif tag in _UNSEEN:
            self._sink = self._row[-1] if self._row else self.text

    def handle_data(self, data: str) -> None:
        self._sink.append(data)

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """A browser takes `<![...>` for a comment, where Python's parser raises on most."""
        return self.parse_bogus_comment(i)

    def _end_row(self) -> None:
        if self._row:
            self.text += ["\n", "\t".join(" ".join("".join(cell).split()) for cell in self._row), "\n"]
        self._row, self._sink = [], self.text
