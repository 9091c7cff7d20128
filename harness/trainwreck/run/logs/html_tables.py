"""Turns the tables of an HTML page into lines with tabs between their cells."""

from html.parser import HTMLParser

from trainwreck.errors import InputError

MAX_COLSPAN = 100
_UNSEEN = ("script", "style")
_ENDS_A_ROW = ("tr", "table", "thead", "tbody", "tfoot")


def with_tables_as_text(page: str) -> str:
    """The text outside the tables stays as it is. A row that is cut off within a cell is left out."""
    parser = _Tables()
    cut_between_cells = page.rstrip()[-5:].lower() == "</td>"
    try:
        parser.feed(
            page + ("</tr>" if cut_between_cells else "\n")
        )  # never closed: it holds half a tag at most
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
