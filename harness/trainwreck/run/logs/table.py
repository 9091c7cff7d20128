"""Tables: CSV exports, Markdown, HTML, and columns pasted from a notebook or a forum post."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from trainwreck.errors import InputError
from trainwreck.run.logs.header import SPACES, Header, guess_header, header_in, separator_of_row, split
from trainwreck.run.logs.names import JUDGED, is_known, name_of, split_run
from trainwreck.run.logs.numbers import decimal_mark, first_unreadable, number
from trainwreck.run.logs.options import LogOptions
from trainwreck.run.logs.pasted import MAX_HEADER, plain_lines
from trainwreck.run.logs.sheet import BATCH, Sheet

MAX_SPACED_HEADER_WORDS = 200
LINES_UNDER_HEADER = 3  # a rule or a row of units may come before the first row
MIN_BARE_ROWS = 3
_HEADER_WORD = re.compile("loss|value|reward|norm|rate|lr", re.IGNORECASE)
_STARTS_LIKE_A_ROW = re.compile(r"""[\s|"*]*[-+]?\.?\d""")


def read_table(text: TextIO, options: LogOptions) -> Sheet:
    """Reads the rows under every header in the text. Titles, rules, totals and prose are passed over."""
    sheet = Sheet()
    if not options.columns:
        _read_rows(plain_lines(text), None, sheet, options)
    if not sheet.size:
        text.seek(0)
        if header := _header_of_bare_rows(plain_lines(text), sheet, options):
            text.seek(0)
            _read_rows(plain_lines(text), header, sheet, options)
    return sheet


def _read_rows(lines: Iterator[str], given: Header | None, sheet: Sheet, options: LogOptions) -> None:
    header, decimal = given, options.decimal
    rows: list[list[str]] = []
    proposed, patience = None, 0  # a line that looks like a header, until a row under it proves it one

    def flush() -> None:
        nonlocal decimal
        if header and rows:
            decimal = decimal or decimal_mark(_measurements(header, rows), header.separator)
            sheet.add_rows(header.names, rows, decimal or ".")
            rows.clear()

    for line in lines:
        if proposed and _row(line, proposed):
            flush()
            header, proposed = _checked(proposed), None
        if header and (row := _row(line, header)):
            rows.append(row)
            if len(rows) >= BATCH:
                flush()
        elif given is None and _may_be_header(line, options) and (found := header_in(line, options.loss)):
            proposed, patience = found, LINES_UNDER_HEADER
        elif proposed and line.strip(" \t\n,;") and (patience := patience - 1) < 0:
            proposed = None
    flush()


def _may_be_header(line: str, options: LogOptions) -> bool:
    if len(line) > MAX_HEADER or not (_HEADER_WORD.search(line) or (options.loss and options.loss in line)):
        return False
    return " - " in line or line.count(" ") <= MAX_SPACED_HEADER_WORDS or "|" in line or "  " in line


def _row(line: str, header: Header) -> list[str]:
    """The line's cells, one for each column. There are none unless it is a row of this table."""
    cells = split(line, header.separator)
    if len(cells) != len(header.names) and not (cells := _fitted(cells, header, not line.endswith("\n"))):
        return []
    key = cells[header.key]
    if not key.isdigit() and number(key) is None:
        return []
    if header.separator == SPACES and first_unreadable((cells[at] for at in header.measured), "."):
        return []  # a sentence that happens to start with a number
    return cells


def _fitted(cells: list[str], header: Header, cut_off: bool) -> list[str]:
    width = len(header.names)
    if len(cells) < width:
        # Spaces cannot show which cell is empty. It is safe to guess only of an evaluation at the end.
        evaluation_missing = len(cells) == width - 1 and all(map(is_known, header.names))
        evaluation_missing &= name_of(header.names[-1]) == "eval_loss"
        if cut_off or len(cells) < 2 or (header.separator == SPACES and not evaluation_missing):
            return []
        return cells + [""] * (width - len(cells))
    if header.separator == SPACES and not header.complete:
        return cells[:width]
    if header.separator == SPACES and len(cells) == width + 1 and header.has_axis and cells[0].isdigit():
        # pandas prints an index under no name. A word after the row, such as a remark, is no index.
        return cells[1:] if number(cells[-1]) is not None else cells[:width]
    return [] if any(cell.strip() for cell in cells[width:]) else cells[:width]


def _checked(header: Header) -> Header:
    for name, count in Counter(map(str.lower, header.names)).items():
        if count > 1 and name_of(split_run(name)[1]) in JUDGED:
            raise InputError(f"is ambiguous: {count} columns are named {name!r}. Rename them with --columns.")
    return header


def _measurements(header: Header, rows: list[list[str]]) -> Iterator[str]:
    return (row[at] for at in header.measured or range(len(header.names)) for row in rows)


def _header_of_bare_rows(lines: Iterator[str], sheet: Sheet, options: LogOptions) -> Header | None:
    """The columns of the first few lines running that hold only numbers."""
    rows: list[list[str]] = []
    above, shared = "", None
    for line in lines:
        if not line.strip(" \t\n,;|:-"):
            continue
        separator = _bare_separator(line, options)
        if separator and (not rows or separator == shared):
            shared = separator
            rows.append(split(line, separator))
        elif len(rows) < MIN_BARE_ROWS:
            rows, above = [], line[:MAX_HEADER]
        else:
            break
        if len(rows) >= BATCH:
            break
    if shared is None or len(rows) < MIN_BARE_ROWS:
        return None
    if not options.columns:
        header = guess_header(rows, shared, above)
        sheet.remarks.append(f"no header: read as {', '.join(header.names)}")
        return header
    if (width := max(map(len, rows))) != len(options.columns):
        raise InputError(f"has {width} columns, but --columns names {len(options.columns)}.")
    return Header(options.columns, shared)


def _bare_separator(line: str, options: LogOptions) -> str | None:
    if len(line) > MAX_HEADER:
        return None
    for separator in (*"\t|;", SPACES, ",") if options.columns else ():
        header = Header(options.columns, separator)
        if len(split(line, separator)) == len(header.names) and _row(line, header):
            return separator
    return separator_of_row(line) if _STARTS_LIKE_A_ROW.match(line) else None
