"""Streams the rows of a data file, numbered as `datasets.load_dataset` numbers them."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from trainwreck.analysis.sources import preamble
from trainwreck.errors import InputError

LONGEST_ROW = 256 * 2**20  # characters
CHUNK = 2**20
_BETWEEN_VALUES = re.compile(r"[\s,\]]*")

Record = tuple[int | None, Any]  # the line on which a row starts, and its content


@dataclass(frozen=True)
class Row:
    index: int  # from 0
    line: int | None  # from 1; None where the file has no lines to speak of
    fields: list[str]


def read_rows(path: Path) -> Iterator[Row]:
    """The file's name decides the format, as it did for the script that loaded the file."""
    try:
        for index, (line, content) in enumerate(_records(path)):
            yield Row(index, line, list(_strings(content)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, RecursionError, csv.Error, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}.") from error


def has_a_reader(path: Path) -> bool:
    """A file of any other name is read as lines of text, for want of a better way."""
    return _suffix(path) in (*_READERS, ".parquet", ".txt")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _records(path: Path) -> Iterator[Record]:
    suffix = _suffix(path)
    if suffix == ".parquet":
        yield from _parquet(path)
        return
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        if "\0" in file.read(4):
            raise ValueError("it is not UTF-8 text. Save it as UTF-8 JSONL, JSON, CSV or text, or as Parquet")
        file.seek(0)
        yield from _READERS.get(suffix, _lines)(file)


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW), ""), start=1):
        if len(line) == LONGEST_ROW:
            raise ValueError(f"line {number} is longer than {LONGEST_ROW:,} characters")
        yield number, line


def _head(file: TextIO) -> list[str]:
    """The first lines, of which the last may be cut off. The file is left at its beginning."""
    head = file.read(CHUNK).split("\n")[: preamble.SAMPLED_LINES]
    file.seek(0)
    return head


def _json_lines(file: TextIO) -> Iterator[Record]:
    head = _head(file)
    above = preamble.lines_above_json(head)
    if _is_one_document([line for line in head[above:] if line.strip()]):
        yield from _json(file)
        return
    for number, line in islice(_lines(file), above, None):
        if line.strip() and not preamble.is_comment(line):
            try:
                yield number, json.loads(line)
            except ValueError:
                yield number, line  # a damaged line may be the very one that is sought


def _is_one_document(lines: list[str]) -> bool:
    """An array, or indented objects, which `datasets` loads under this name too. A row may itself be an array."""
    first = lines[0].strip() if lines else ""
    return first == "{" or (first.startswith("[") and (len(lines) == 1 or not first.endswith("]")))


def _table(file: TextIO) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_ROW)
    above, delimiter = preamble.table_start(_head(file))
    reader = csv.reader((line for _, line in islice(_lines(file), above, None)), delimiter=delimiter)
    header = next(reader, [])
    start = above + reader.line_num + 1
    for cells in reader:
        is_blank = not cells or (len(cells) == 1 and cells[0].isspace())
        if not is_blank and not (len(cells) < len(header) and preamble.is_comment(cells[0])):
            yield start, cells
        start = above + reader.line_num + 1


def _json(file: TextIO) -> Iterator[Record]:
    """An array of rows, rows one after another, or one object that holds the array."""
    above = preamble.lines_above_json(_head(file))
    for _ in range(above):
        file.readline()
    start = "\n" * above + file.read(CHUNK)
    is_array = start.lstrip().startswith("[")
    values = _json_values(start.replace("[", " ", 1) if is_array else start, file)
    first, second = next(values, None), next(values, None)
    if first and not second and not is_array and isinstance(first[1], dict):
        lists = [value for value in first[1].values() if isinstance(value, list)]
        yield from ((None, row) for row in max(lists, key=len, default=[first[1]]))
    else:
        yield from chain(filter(None, [first, second]), values)


def _json_values(buffer: str, file: TextIO) -> Iterator[Record]:
    """The values of an array whose opening bracket is gone. No streaming library tells their lines."""
    decoder = json.JSONDecoder()
    position, line = 0, 1
    while True:
        gap = _BETWEEN_VALUES.match(buffer, position)
        start = gap.end() if gap else position
        line += buffer.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(buffer, start)
        except json.JSONDecodeError as error:
            rest = buffer[start:]
            more = file.read(max(CHUNK, len(rest))) if len(rest) < LONGEST_ROW else ""
            if not more and not rest:
                return
            if not more:
                problem = f"is not JSON, or is longer than {LONGEST_ROW:,} characters"
                raise ValueError(f"the value at line {line} {problem}") from error
            buffer, position = rest + more, 0
        else:
            yield line, value
            line += buffer.count("\n", start, position)


def _parquet(path: Path) -> Iterator[Record]:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError as error:
        raise ValueError("Parquet needs pyarrow. Run: pip install pyarrow") from error
    with ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=1024):
            yield from ((None, row) for row in batch.to_pylist())


def _strings(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict | list):
        for item in content.values() if isinstance(content, dict) else content:
            yield from _strings(item)


_READERS = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json, ".csv": _table, ".tsv": _table}
