"""What the recorder and the reader agree on. docs/recording.md describes the format."""

import binascii
import functools
import json
import math
import zlib
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trainwreck.run.records.base import Event, Record

VERSION = 3

STATE_HEADER_BYTES = 512

UNKNOWN = -1  # a row, or a count of supervised tokens
MEASURED = 1  # flag: the sample's loss is known, so a NaN in it is real
FRAGMENT = 2  # flag: packing cut the sample out of a longer row
PER_SEQUENCE = 4  # flag: the loss is the whole sample's, as in classification or DPO, and no mean over tokens

UNKNOWN_AXIS = 8  # flag: nothing shows that the batch's first axis is the samples, and not time
STEP_SAMPLES = 32  # how many samples' figures a step's event holds; a kept batch holds all
MAX_SEQUENCES, FIRST_SEQUENCES = 1024, 128  # of a larger batch, only the first are kept
NOISY_TOKENS = 16  # a mean over this many tokens varies as much by chance as rows do by content

_SAMPLE_FIELDS = [
    ("row", "<i4"),
    ("loss", "<f4"),
    ("supervised", "<i4"),
    ("length", "<i4"),
    ("micro_batch", "<u2"),
    ("flags", "u1"),
]
SAMPLE = np.dtype(_SAMPLE_FIELDS)
STEP_SAMPLE = np.dtype([("step", "<i4"), *_SAMPLE_FIELDS])
TOKEN = np.dtype([("id", "<i4"), ("loss", "<f4"), ("supervised", "?")])

_SEAL = b',"crc":"%08x"}\n'
_SEAL_BYTES = len(_SEAL % 0)


def _fields(value: Any) -> dict[str, Any]:
    """A field is left out where it is None by default too."""
    optional = _none_by_default(value.__class__)
    return {name: one for name, one in vars(value).items() if one is not None or name not in optional}


@functools.cache
def _none_by_default(kind: Any) -> set[str]:
    return {field.name for field in fields(kind) if field.default is None}


_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":"), default=_fields)


def pack(array: NDArray[Any]) -> str:
    return binascii.b2a_base64(array.tobytes(), newline=False).decode()


def unpack(text: str, dtype: DTypeLike) -> NDArray[Any]:
    return np.frombuffer(binascii.a2b_base64(text, strict_mode=True), dtype)


def to_record(event: Record, run: int) -> dict[str, Any]:
    event = event.as_stored() if isinstance(event, Event) else event
    record = {"event": event.kind, "run": run, **_fields(event)}
    if isinstance(event, Event):
        del record["rank"]
    return record


def to_line(record: dict[str, Any]) -> bytes:
    """Strict JSON, with "nan", "inf" and "-inf" as strings. Its last key is a checksum of all before it."""
    try:
        body = _ENCODER.encode(record).encode()[:-1]
    except ValueError:
        body = _ENCODER.encode(_spell_non_finite(record)).encode()[:-1]
    return body + _SEAL % zlib.crc32(body) if record else b"{}\n"


def is_intact(line: bytes) -> bool:
    """Whether a line holds what was written, even if a tool has since changed its spacing."""
    if line.endswith(_SEAL % zlib.crc32(line[:-_SEAL_BYTES])):
        return True
    try:
        record = json.loads(line)
        crc = int(record.pop("crc"), 16)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return False
    return to_line(record).endswith(_SEAL % crc)


def _spell_non_finite(value: Any) -> Any:
    if is_dataclass(value):
        value = _fields(value)
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_non_finite(item) for item in value]
    return str(float(value)) if isinstance(value, float) and not math.isfinite(value) else value


def kept_sequences(batch_size: int) -> int:
    return batch_size if batch_size <= MAX_SEQUENCES else FIRST_SEQUENCES
