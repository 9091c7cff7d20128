"""Turns the JSON of a line into its type, and tells which kind of evidence a damaged line held."""

import functools
import json
import pkgutil
import re
from collections.abc import Callable
from dataclasses import fields
from importlib import import_module
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, core_schema

from trainwreck.run import measurements, records
from trainwreck.run.model import UNKNOWN_KIND
from trainwreck.run.records.base import Event, Named, Record
from trainwreck.run.records.settings import SETTING_TYPES

KINDS: dict[str, type[Record]] = {
    found.kind: found
    for package in (records, measurements)
    for module in pkgutil.iter_modules(package.__path__)
    for found in vars(import_module(f"{package.__name__}.{module.name}")).values()
    if isinstance(found, type) and issubclass(found, Record) and found not in (Record, Event, Named)
}
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

_KIND = re.compile(rb'\{\s*"event":\s*"([a-z-]+)"')
_ENVELOPE = {"event", "run", "step", "rank", "crc"}
_FIELDS = {name: {field.name for field in fields(kind)} - _ENVELOPE for name, kind in KINDS.items()}
_FIELDS["process"] = {"format"}

_NON_FINITE = core_schema.no_info_after_validator_function(
    float, core_schema.literal_schema(["nan", "inf", "-inf"])
)
_NUMBER = core_schema.union_schema([core_schema.float_schema(strict=True), _NON_FINITE], mode="left_to_right")


def _validator(shape: Any) -> Callable[[Any], Any]:
    """It raises ValueError for a value of another shape."""
    return SchemaValidator(_without_coercion(TypeAdapter(shape).core_schema)).validate_python


validator: Callable[[Any], Callable[[Any], Any]] = functools.cache(_validator)


def valid_settings(values: dict[str, Any]) -> dict[str, Any]:
    return {name: validator(SETTING_TYPES.get(name, Any))(value) for name, value in values.items()}


def _without_coercion(schema: Any) -> Any:
    """Pydantic's own strict mode would refuse a dict for a dataclass, and "nan" for a number."""
    if isinstance(schema, list):
        return list(map(_without_coercion, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "float":
        return _NUMBER
    if schema.get("type") in ("int", "bool", "str"):
        return {**schema, "strict": True}
    return {key: _without_coercion(value) for key, value in schema.items()}


def kinds_of_damaged_line(line: bytes) -> list[str]:
    """By its name, or else by its keys. A line that swallowed the next one counts for both."""
    named = [found.decode() for found in _KIND.findall(line)]
    if named and all(name in _FIELDS for name in named):
        return named
    try:
        keys = json.loads(line).keys() - _ENVELOPE
    except DAMAGE:
        return [UNKNOWN_KIND]
    shared = {name: len(keys & known) for name, known in _FIELDS.items()}
    most = max(shared.values())
    return [name for name, count in shared.items() if count == most] if most else [UNKNOWN_KIND]
