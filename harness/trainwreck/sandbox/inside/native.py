"""Hands the redirected path to libraries that open files from C, C++ or Rust.

This list keeps scripts running. It is not what keeps files safe: Landlock refuses a writer that is missing here.
"""

import contextlib
import os
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from trainwreck.sandbox.inside.operations import Operations
from trainwreck.sandbox.inside.redirect import redirected
from trainwreck.sandbox.inside.replacing import around_once_imported

READ, UPDATE, REPLACE = os.O_RDONLY, os.O_RDWR | os.O_CREAT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC


class Opener(NamedTuple):
    name: str
    place: int  # of the path among the arguments
    keyword: str
    flags: int | None  # None: as the next argument says, which is `mode` or `shared`


OPENERS = {
    "torch": [
        Opener("serialization._open_zipfile_writer_file.__init__", 1, "name", REPLACE),
        Opener("UntypedStorage.from_file", 0, "filename", None),
        Opener("from_file", 0, "filename", None),
    ],
    "torch.jit": [Opener("ScriptModule.save", 1, "f", REPLACE), Opener("load", 0, "f", READ)],
    "safetensors": [
        Opener("serialize_file", 1, "filename", REPLACE),
        Opener("safe_open", 0, "filename", READ),
    ],
    "tokenizers": [
        Opener("Tokenizer.save", 1, "path", REPLACE),
        Opener("Tokenizer.from_file", 0, "path", READ),
    ],
    "pyarrow": [Opener("memory_map", 0, "path", None), Opener("output_stream", 0, "source", REPLACE)],
    "pyarrow.ipc": [
        Opener("RecordBatchFileWriter.__init__", 1, "sink", REPLACE),
        Opener("RecordBatchStreamWriter.__init__", 1, "sink", REPLACE),
    ],
    "pyarrow.feather": [Opener("write_feather", 1, "dest", REPLACE), Opener("read_table", 0, "source", READ)],
    "pyarrow.parquet": [
        Opener("ParquetWriter.__init__", 1, "where", REPLACE),
        Opener("ParquetFile.__init__", 1, "source", READ),
        Opener("read_table", 0, "source", READ),
    ],
    "sqlite3": [Opener("connect", 0, "database", UPDATE)],
    "h5py": [Opener("File.__init__", 1, "name", None)],
}


def redirect_native_openers(operations: Operations) -> None:
    for module, openers in OPENERS.items():
        for opener in openers:
            around_once_imported(module, opener.name, _open, operations, opener)


def _open(operations: Operations, opener: Opener, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, flags = list(args), opener.flags
    if flags is None:
        mode = given[opener.place + 1 :] or [kwargs.get("mode", kwargs.get("shared"))]
        flags = READ if mode[0] in (None, False, "r", "rb") else UPDATE
    if len(given) > opener.place:
        given[opener.place] = _real_path(operations, given[opener.place], flags)
    elif opener.keyword in kwargs:
        kwargs[opener.keyword] = _real_path(operations, kwargs[opener.keyword], flags)
    return original(*given, **kwargs)


def _real_path(operations: Operations, path: Any, flags: int) -> Any:
    if not isinstance(path, str | bytes | os.PathLike) or (name := os.fsdecode(path)) in ("", ":memory:"):
        return path
    if name.startswith("file:"):
        address = urlsplit(name)
        mode = parse_qs(address.query).get("mode", [""])[0]
        if mode == "memory":
            return path
        real = _real_path(operations, unquote(address.path), READ if mode == "ro" else flags)
        return address._replace(path=quote(real)).geturl() if real.startswith("/") else path
    if "://" in name:
        return path
    with redirected():
        if flags != READ:
            return operations.for_writing(name, flags)
        with contextlib.suppress(OSError):
            return operations.for_reading(name)
    return path
