"""TensorBoard event files: length-prefixed protocol buffers."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory

from trainwreck.run.logs.json_logs import parse, settings_in
from trainwreck.run.logs.sheet import Column, Sheet

Scalar = tuple[int, bytes, float]  # its step, its tag and its value

_LENGTH = struct.Struct("<Q")
HEADER_BYTES, FOOTER_BYTES = 12, 4  # the length and its checksum; the payload's checksum
BATCH = 2000  # events
SETTINGS_TAGS = ("args/text_summary", "model_config/text_summary")
TENSOR_FORMATS = {1: struct.Struct("<f"), 2: struct.Struct("<d")}  # by TensorFlow's number for the type

# The part of TensorBoard's schema that scalars use: each field's name, number, type, and whether it repeats.
_SCHEMA = {
    "Tensor": [
        ("dtype", 1, "int32", False),
        ("tensor_content", 4, "bytes", False),
        ("float_val", 5, "float", True),
        ("double_val", 6, "double", True),
        ("string_val", 8, "bytes", True),
    ],
    "Value": [
        ("tag", 1, "bytes", False),
        ("simple_value", 2, "float", False),
        ("tensor", 8, "Tensor", False),
    ],
    "Summary": [("value", 1, "Value", True)],
    "Event": [("step", 2, "int64", False), ("summary", 5, "Summary", False)],
    # Messages that are joined end to end parse as one, and each field that repeats then holds a column.
    "Events": [("step", 2, "int64", True), ("summary", 5, "bytes", True)],
    "Scalars": [("tag", 1, "bytes", True), ("simple_value", 2, "float", True)],
    "Summaries": [("value", 1, "Scalars", False)],
}


def read_events(files: Iterable[bytes]) -> Sheet:
    """The scalars of several files, one after the other, as a resumed run writes them."""
    sheet, steps = Sheet(), array("d")
    columns: dict[bytes, tuple[array, array]] = defaultdict(lambda: (array("q"), array("d")))
    payloads = (payload for data in files for payload in _payloads(data))
    while batch := list(islice(payloads, BATCH)):
        for step, tag, scalar in _plain_scalars(batch) or _scalars(batch, sheet):
            rows, values = columns[tag]
            rows.append(len(steps))
            values.append(scalar)
            steps.append(step)
    sheet.size = len(steps)
    for tag, (rows, values) in columns.items():
        sheet.add("", tag.decode(errors="replace"), Column(np.array(rows), np.array(values)))
    sheet.add("", "global_step", Column(np.arange(len(steps)), np.array(steps)))
    return sheet


def _payloads(data: bytes) -> Iterator[bytes]:
    """Stops where the file is cut off."""
    start, size, length_at = HEADER_BYTES, len(data), _LENGTH.unpack_from
    while start <= size:
        end = start + length_at(data, start - HEADER_BYTES)[0]
        if end > size or end == start:
            return
        yield data[start:end]
        start = end + FOOTER_BYTES + HEADER_BYTES


def _plain_scalars(payloads: list[bytes]) -> Iterable[Scalar] | None:
    """All at once, which is several times quicker. None unless each event holds a step and one plain value."""
    try:
        events = _types()["trainwreck.Events"].FromString(b"".join(payloads))
        scalars = _types()["trainwreck.Summaries"].FromString(b"".join(events.summary)).value
    except message.DecodeError:
        return None
    columns = (events.step, scalars.tag, scalars.simple_value)
    if any(len(column) != len(payloads) for column in (events.summary, *columns)):
        return None
    return zip(*(column[:] for column in columns), strict=True)


def _scalars(payloads: list[bytes], sheet: Sheet) -> Iterator[Scalar]:
    """Passes over a damaged record."""
    for payload in payloads:
        try:
            event = _types()["trainwreck.Event"].FromString(payload)
        except message.DecodeError:
            continue
        for value in event.summary.value:
            scalar = value.simple_value if value.HasField("simple_value") else _from_tensor(value, sheet)
            if scalar is not None:
                yield event.step, value.tag, scalar


def _from_tensor(value: Any, sheet: Sheet) -> float | None:
    """TensorFlow 2 writes a scalar as a tensor. Trainer writes its settings as a tensor of text."""
    tensor = value.tensor
    if tensor.string_val and value.tag.decode(errors="replace") in SETTINGS_TAGS:
        sheet.settings |= settings_in(parse(tensor.string_val[0].decode(errors="replace")))
    packed = TENSOR_FORMATS.get(tensor.dtype)
    if packed and len(tensor.tensor_content) == packed.size:
        return packed.unpack(tensor.tensor_content)[0]
    listed = tensor.float_val or tensor.double_val
    return listed[0] if len(listed) == 1 else None


@cache
def _types() -> Any:
    """Declared here because `tensorboard` brings gRPC and a web server, and `tensorboardX` imports torch.

    Installing either also makes the Trainer of transformers 4 log to it by default.
    """
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="trainwreck_events.proto", package="trainwreck")
    for name, fields in _SCHEMA.items():
        declared = file.message_type.add(name=name)
        for field_name, field_number, kind, repeats in fields:
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            field = declared.field.add(name=field_name, number=field_number, label=label)
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".trainwreck.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])
