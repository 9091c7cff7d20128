"""Tells which kind of evidence a line held before it was damaged."""

import json
import re
from dataclasses import fields

from trainwreck.run.model import UNKNOWN_KIND
from trainwreck.run.recording.validation import KINDS

DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

_KIND = re.compile(rb'\{\s*"event":\s*"([a-z-]+)"')
_ENVELOPE = {"event", "run", "step", "rank", "crc"}
_FIELDS = {name: {field.name for field in fields(kind)} - _ENVELOPE for name, kind in KINDS.items()}
_FIELDS["process"] = {"format"}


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
