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


def stage_here(name: str, rows: int = 0, **details: Any) -> Data:
    place = places.here(name, keep_text=False)
    file, line = (place.file, place.line) if place else (None, None)
    return Data(name=name, rows_in=rows, rows_out=rows, file=file, line=line, details=details)


def has_room(recorder: Recorder, name: str, most_rows: int) -> bool:
    """Whether the calling line's rows are still counted. Once training has begun, only those of a `map` are."""
    if (recorder.runs.last_trained() and not this_thread.map) or not recorder.is_free():
        return False
    so_far = recorder.runs.stages.get(_key(stage_here(name)))
    return so_far is None or (so_far.rows_in or 0) < most_rows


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
