"""Keeps the events of calls that a script may make thousands of times to a few."""

import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from trainwreck.recorder.recorder import Recorder
from trainwreck.run.events.base import Record

MAX_OF_A_KIND = 16

_told: weakref.WeakKeyDictionary[Any, defaultdict[str, set[Hashable]]] = weakref.WeakKeyDictionary()


def note_if_new(recorder: Recorder, event: Record, gist: Hashable = None) -> None:
    """Write the event unless this run already has one with the same `gist`, which by default is all of it."""
    told = _told.setdefault(recorder.last_trained() or recorder, defaultdict(set))[event.kind]
    gist = repr(event) if gist is None else gist
    if gist not in told and len(told) < MAX_OF_A_KIND:
        told.add(gist)
        recorder.note(event)
