"""A log's bytes, and the limits on them."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from trainwreck.errors import InputError

MAX_BYTES = 512 * 2**20
HEAD_BYTES = 4 * 2**20  # a text log's first record must lie within these
MAX_NESTING = 100
MAX_FIGURES = 10_000
MAX_RUNS = 1000


@contextmanager
def naming(source: str | Path) -> Iterator[None]:
    """The readers' messages are predicates: this gives them their subject."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source} {error}") from error


def read_bytes(path: str | Path) -> bytes:
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with Path(path).open("rb") as file:
                _refuse_past_limit(Path(path).stat().st_size)
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from error
    _refuse_past_limit(len(data))
    return data


def as_text(data: bytes) -> TextIO:
    """Decodes as it is read, so that a large log is not held twice. Every kind of line end becomes \\n."""
    return io.TextIOWrapper(io.BytesIO(data), encoding=json.detect_encoding(data), errors="replace")


def _refuse_past_limit(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"is larger than the limit of {MAX_BYTES // 2**20} MiB.")
