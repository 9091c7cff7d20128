"""Reads a safetensors file in pieces. The safetensors library cannot give numpy a bfloat16 or float8 tensor."""

import math
import zlib
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError

from trainwreck.run.saved.facts import EMBEDDING, OUTPUT_HEAD, SavedTensor

MAX_HEADER_BYTES = 32 * 2**20
MAX_DIMENSIONS = 64  # the product of a long shape takes quadratic time
PIECE_BYTES = 4 * 2**20
# Without their sign, floats are ordered as their bits are. Each type's bytes, and the bits of its largest finite value.
_FLOATS = {
    "F64": (8, 0x7FEF_FFFF_FFFF_FFFF),
    "F32": (4, 0x7F7F_FFFF),
    "BF16": (2, 0x7F7F),
    "F16": (2, 0x7BFF),
    "F8_E5M2": (1, 0x7B),
    "F8_E4M3": (1, 0x7E),
}
_ONE = {"F64": 0x3FF0_0000_0000_0000, "F32": 0x3F80_0000, "BF16": 0x3F80, "F16": 0x3C00}
_QUANT_STATE = ".quant_state."
_LFS_POINTER = b"version https://git-lfs"


class Damaged(Exception):
    """The message completes a sentence that begins with the file's name."""


class TooLarge(Exception):
    pass


class _Entry(BaseModel):
    dtype: str = Field(pattern=r"^(BOOL|BF16|C64|[IU](8|16|32|64)|F(4|16|32|64)|F[68]_E[0-9]M[0-9](FNUZ)?)$")
    shape: tuple[Annotated[int, Field(ge=0, lt=2**64)], ...] = Field(max_length=MAX_DIMENSIONS)
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


_HEADER = TypeAdapter(dict[str, Any])
_METADATA: TypeAdapter[Any] = TypeAdapter(dict[str, str] | None)
_ENTRIES = TypeAdapter(dict[str, _Entry])


def check_start(file: BinaryIO) -> None:
    """What goes wrong with a file of any format."""
    start = file.read(len(_LFS_POINTER))
    file.seek(0)
    if not start:
        raise Damaged("is empty")
    if start == _LFS_POINTER:
        raise Damaged("is a Git LFS pointer, and not the weights (run git lfs pull)")


def read_tensors(path: Path) -> list[SavedTensor]:
    with path.open("rb") as file:
        check_start(file)
        entries = _read_header(file, path.stat().st_size)
        start = file.tell()
        return [_measured(file, start, name, entry) for name, entry in entries]


def without_packed_values(tensors: list[SavedTensor]) -> list[SavedTensor]:
    """bitsandbytes may store a 4-bit weight under a floating-point dtype, though its bits are no such numbers."""
    packed = {one.name.partition(_QUANT_STATE)[0] for one in tensors if _QUANT_STATE in one.name}
    return [SavedTensor(one.name, one.dtype, one.shape) if one.name in packed else one for one in tensors]


def _read_header(file: BinaryIO, size: int) -> list[tuple[str, _Entry]]:
    length = int.from_bytes(file.read(8), "little")
    if size > 8 and file.read(1) != b"{":
        raise Damaged("is not a safetensors file")
    if 8 + length > size:
        raise Damaged("is cut off inside its header")
    if length > MAX_HEADER_BYTES:
        raise TooLarge(f"has a header over the limit of {MAX_HEADER_BYTES // 2**20} MiB")
    file.seek(8)
    try:
        header = _HEADER.validate_json(file.read(length))
        _METADATA.validate_python(header.pop("__metadata__", None))
        entries = sorted(_ENTRIES.validate_python(header).items(), key=lambda item: item[1].data_offsets)
    except ValidationError:
        raise Damaged("has a damaged header") from None
    end = 0
    for _, entry in entries:
        first, last = entry.data_offsets
        width = _FLOATS.get(entry.dtype, [None])[0]
        if first != end or last < first or (width and last - first != width * math.prod(entry.shape)):
            raise Damaged("has a damaged header")
        end = last
    if (wanted := 8 + length + end) != size:
        how = "is cut off" if size < wanted else "is too long"
        raise Damaged(f"{how}: it has {size:,} bytes, and its header describes {wanted:,}")
    return entries


def _measured(file: BinaryIO, start: int, name: str, entry: _Entry) -> SavedTensor:
    if entry.dtype not in _FLOATS:
        return SavedTensor(name, entry.dtype, entry.shape)
    (width, largest), (first, last) = _FLOATS[entry.dtype], entry.data_offsets
    checksum = 0 if EMBEDDING.search(name) or OUTPUT_HEAD.search(name) else None
    peak, all_one = 0, entry.dtype in _ONE
    file.seek(start + first)
    for offset in range(first, last, PIECE_BYTES):
        piece = file.read(min(PIECE_BYTES, last - offset))
        bits = np.frombuffer(piece, f"<u{width}")
        peak = max(peak, int((bits & (2 ** (8 * width - 1) - 1)).max()))
        all_one = all_one and bool((bits == _ONE[entry.dtype]).all())
        checksum = None if checksum is None else zlib.crc32(piece, checksum)
    infinite = peak == largest + 1 and entry.dtype != "F8_E4M3"  # which has only NaN
    nan = peak > largest and not infinite
    return SavedTensor(name, entry.dtype, entry.shape, nan, infinite, not peak, checksum, all_one)
