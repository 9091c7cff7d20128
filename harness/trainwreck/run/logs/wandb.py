"""The `.wandb` file in which W&B keeps a run's history."""

import json
import struct
import zlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainwreck.errors import InputError
from trainwreck.run.logs.sheet import Sheet
from trainwreck.run.logs.source import read_bytes

_FRAME, _BLOCK_BYTES, _ENDS_A_MESSAGE = struct.Struct("<IHB"), 2**15, (1, 4)


def read_wandb(path: Path) -> Sheet:
    if not find_spec("wandb"):
        raise InputError("can be read only with W&B's library: pip install wandb")
    sheet = Sheet(nans_are_measured=True)
    sheet.add_records(_records(path, sheet))
    return sheet


def _records(path: Path, sheet: Sheet) -> Iterator[dict[str, Any]]:
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        for message in _messages(read_bytes(path)):
            if items := Record.FromString(message).history.item:
                yield {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}
    except (DecodeError, EOFError, json.JSONDecodeError):
        sheet.remarks.append("the file is cut off or damaged, and was read up to there")


def _messages(data: bytes) -> Iterator[bytes]:
    """The file is a LevelDB log, for which W&B's library no longer has a reader."""
    at, parts = _FRAME.size, []  # the file's own header has the same size
    while at < len(data):
        if (room := -at % _BLOCK_BYTES) < _FRAME.size:
            at += room
        if at + _FRAME.size > len(data):
            raise EOFError
        checksum, length, kind = _FRAME.unpack_from(data, at)
        at += _FRAME.size + length
        parts.append(data[at - length : at])
        if zlib.crc32(parts[-1], zlib.crc32(bytes([kind]))) != checksum:
            raise EOFError
        if kind in _ENDS_A_MESSAGE:
            yield b"".join(parts)
            parts = []
