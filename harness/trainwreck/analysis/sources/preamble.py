"""Where a data file's rows begin, under any title, comment or `sep=` line."""

import csv
import re
from collections import Counter
from collections.abc import Mapping, Sequence

MOST_LINES = 30  # above the first row
SAMPLED_LINES = 200
DELIMITERS = ",\t;"
_COMMENT = re.compile(r"\s*(#(?![,;\t])|//)")
_DECLARED = re.compile(r'"?sep=(.)', re.IGNORECASE)  # as Excel reads it
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{|\[\s*([-\d{\["]|$))|.*["\]\d]\s*\}\s*$')
_BARE_NAME = re.compile(r"[a-z_]{1,40}")
_NAME = re.compile(r"#?|[^\W\d].{0,40}(?<![.?!])")


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def lines_above_json(head: Sequence[str]) -> int:
    lines = enumerate(head[:MOST_LINES])
    return next((at for at, line in lines if not is_comment(line) and _LOOKS_LIKE_JSON.match(line)), 0)


def table_start(head: Sequence[str]) -> tuple[int, str]:
    """How many of a table's first lines stand above its header, and its delimiter."""
    declared = _DECLARED.match(head[0])
    delimiters = declared[1] if declared else DELIMITERS
    lines = {at: line for at, line in enumerate(head[:MOST_LINES]) if line.strip() and (at or not declared)}
    headers = [(_header(lines, one, _usual_width(head, one)), one) for one in delimiters]
    if found := [(header, one) for header, one in headers if header]:
        (_, at), delimiter = min(found)
        return at, delimiter
    # One column, or names that read like data.
    first = [at for at, line in lines.items() if not is_comment(line)][:3] or [0]
    names = [at for at in first if _BARE_NAME.fullmatch(head[at])]
    at = names[0] if names and " " in head[first[0]] else first[0]
    return at, max(delimiters, key=head[at].count)


def _usual_width(head: Sequence[str], delimiter: str) -> int:
    records = csv.reader((line for line in head if not is_comment(line)), delimiter=delimiter)
    widths = Counter(len(cells) for cells in records if cells)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _header(lines: Mapping[int, str], delimiter: str, width: int) -> tuple[bool, int] | None:
    """Whether it is in doubt, and its line. A title can have as many cells as a row: `Questions, March`."""
    doubtful = None
    for at, line in lines.items():
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
        if 1 < len(cells) < width and all(map(_BARE_NAME.fullmatch, cells)) and f"{delimiter} " not in line:
            return False, at  # the rows end in a delimiter, or start with a name of their own
        if len(cells) != width or not any(cells[1:]):
            continue
        are_names = all(map(_NAME.fullmatch, cells)) or cells == list(map(str, range(width)))
        if not is_comment(line) and f"{delimiter} " not in line:
            return (False, at) if are_names else doubtful
        if not doubtful and all(_NAME.fullmatch(cell.lstrip("#/ ")) for cell in cells):
            doubtful = True, at
    return doubtful
