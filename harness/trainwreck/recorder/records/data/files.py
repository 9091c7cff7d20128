"""The data files that the script has read, and where a text stands in them. Their whole paths stay in memory."""

import contextlib
import gzip
import json
import re
import stat
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from trainwreck.recorder.process.stacks import short_name

_TEXT = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
TEXT_SUFFIXES = (*_TEXT, *(f"{suffix}.gz" for suffix in _TEXT))
MOST_FILES = 8  # the largest
MOST_SEARCHES, BYTES_OF_A_SEARCH = 4, 2**28  # which takes about a second
FEWEST_LETTERS, MOST_WORDS = 16, 24
_LONGEST_LINE = 2**24
_BETWEEN_WORDS = rb"(?:\\u[0-9a-fA-F]{4}|\\[nrt]|[^0-9A-Za-z]){1,16}?"  # raw, or as JSON escapes it

Line = tuple[str, int]  # a file's short name, and a number from 1


class DataFiles:
    def __init__(self) -> None:
        self._sizes: dict[Path, int] = {}
        self.from_the_hub: set[str] = set()  # the names of data sets
        self._found: dict[str, Line | None] = {}

    def add(self, path: Path) -> None:
        """Only a regular file, since reading a pipe again would take its data from the script."""
        with contextlib.suppress(OSError, ValueError):  # the script is about to find that out
            status = path.stat()
            if stat.S_ISREG(status.st_mode):
                sizes = self._sizes | {path.absolute(): status.st_size}
                self._sizes = dict(sorted(sizes.items(), key=lambda pair: -pair[1])[:MOST_FILES])

    def settings(self, keep_text: bool) -> dict[str, Any]:
        names = {
            "data.files": ", ".join(short_name(str(path)) for path in self._sizes),
            "data.names": ", ".join(sorted(self.from_the_hub)[:MOST_FILES]),
        }
        values = (names if keep_text else {}) | {"data.bytes": sum(self._sizes.values())}
        return {name: value for name, value in values.items() if value}

    def first_of_several_lines(self, text: str) -> Line | None:
        """That holds the text, in the largest file where more than one does."""
        if text not in self._found and len(self._found) < MOST_SEARCHES:
            pattern = _pattern_of(text)
            self._found[text] = self._search(pattern) if pattern else None
        return self._found.get(text)

    def _search(self, pattern: re.Pattern[bytes]) -> Line | None:
        paths = [path for path in self._sizes if path.name.lower().endswith(TEXT_SUFFIXES)]
        for path in paths:
            lines = _lines(path, BYTES_OF_A_SEARCH // len(paths))
            numbers = list(islice((number for number, line in lines if pattern.search(line)), 2))
            if len(numbers) > 1:
                return short_name(str(path)), numbers[0]
        return None


def _pattern_of(text: str) -> re.Pattern[bytes] | None:
    """Of the words of its longest line, since a chat template may have added the others."""
    words = re.findall(r"\w+", max(text.split("\n"), key=len))[:MOST_WORDS]
    if sum(map(len, words)) < FEWEST_LETTERS:
        return None
    spellings = (dict.fromkeys([word, json.dumps(word)[1:-1]]) for word in words)
    choices = (b"(?:%s)" % b"|".join(re.escape(one.encode()) for one in both) for both in spellings)
    return re.compile(_BETWEEN_WORDS.join(choices))


def _lines(path: Path, most_bytes: int) -> Iterator[tuple[int, bytes]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with contextlib.suppress(OSError, EOFError, zlib.error), opener(path, "rb") as file:
        number = 1
        while most_bytes > 0 and (line := file.readline(_LONGEST_LINE)) and len(line) < _LONGEST_LINE:
            yield number, line
            number, most_bytes = number + 1, most_bytes - len(line)
