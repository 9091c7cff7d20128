"""Adds up what each stage of the data pipeline does to its rows, in this process or in the workers of a `map`."""

import contextlib
import json
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any
from zlib import crc32

from trainwreck.recorder.process import places
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.run.records.data import Data


@dataclass
class RunningMap:
    process: int
    reports: IO[bytes] | None  # a file with no name, which forked workers inherit
    was_heard: bool = False  # its function ran, here or in such a worker


class _Thread(threading.local):
    map: RunningMap | None = None


this_thread = _Thread()
_unread: dict[tuple[object, ...], int] = {}  # rows since the last that was read, by stage


def stage_here(name: str, rows: int = 0, **details: Any) -> Data:
    place = places.here(name, keep_text=False)
    file, line = (place.file, place.line) if place else (None, None)
    return Data(name=name, rows_in=rows, rows_out=rows, file=file, line=line, details=details)


def are_counted(recorder: Recorder) -> bool:
    """Once training has begun, only the rows of a `map` are."""
    return (not recorder.runs.last_trained() or bool(this_thread.map)) and recorder.is_free()


def sample(recorder: Recorder, name: str, rows: int, first_rows: int) -> dict[int, int]:
    """Which of the calling line's next rows to read, and for how many each stands. They must then be added.

    Ever fewer are read after the `first_rows`, but to the very end: a data set may be several, one after another.
    """
    key = _key(stage_here(name))
    so_far = recorder.runs.stages.get(key)
    counted, place = (so_far.rows_in or 0, -1 - _unread.get(key, 0)) if so_far else (0, -1)
    chosen = {}
    # Uneven gaps, since rows may come in a pattern.
    while place + (gap := 1 + crc32(b"%d" % counted) % (1 + 3 * (counted // first_rows))) < rows:
        place, counted = place + gap, counted + gap
        chosen[place] = gap
    if rows > 1 and place < rows - 1:
        chosen[rows - 1], place = rows - 1 - place, rows - 1
    _unread[key] = rows - 1 - place
    return chosen


def add(recorder: Recorder, stage: Data) -> None:
    """To the counts so far of the same line."""
    _tell_the_parent(vars(stage))
    if so_far := recorder.runs.stages.get(_key(stage)):
        rows, counts = (so_far.rows_in or 0) + (stage.rows_in or 0), Counter(so_far.details)
        counts.update(stage.details)
        stage = replace(stage, rows_in=rows, rows_out=rows, details=dict(counts))
    recorder.runs.note_a_stage(stage, _key(stage))


def _key(stage: Data) -> tuple[object, ...]:
    return stage.name, stage.file, stage.line


@contextlib.contextmanager
def mapping(recorder: Recorder, has_workers: bool) -> Iterator[RunningMap]:
    with tempfile.TemporaryFile("a+b", buffering=0) if has_workers else contextlib.nullcontext() as reports:
        running = this_thread.map = RunningMap(os.getpid(), reports)
        try:
            yield running
        finally:
            this_thread.map = None
        if reports:
            reports.seek(0)
            for line in reports.read().splitlines():
                running.was_heard = True
                if fields := json.loads(line):
                    add(recorder, Data(**fields))


def shard_is_mapped(*_: object) -> None:
    if this_thread.map:
        this_thread.map.was_heard = True
        _tell_the_parent({})


def _tell_the_parent(fields: dict[str, Any]) -> None:
    running = this_thread.map
    if running and running.reports and running.process != os.getpid():
        running.reports.write(f"{json.dumps(fields)}\n".encode())
