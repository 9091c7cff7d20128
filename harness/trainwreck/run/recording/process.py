"""Reads one process's file of events, and goes on from there as it grows."""

import binascii
import math
import re
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from trainwreck.errors import InputError
from trainwreck.run import format
from trainwreck.run.derive.deriver import Deriver
from trainwreck.run.folder import EVENTS_SUFFIX
from trainwreck.run.measurements.evaluation import HeldOutLoss
from trainwreck.run.model import Ending, Series
from trainwreck.run.recording import format1
from trainwreck.run.recording.scrubbing import Scrubber
from trainwreck.run.recording.validation import (
    DAMAGE,
    KINDS,
    kinds_of_damaged_line,
    valid_settings,
    validator,
)
from trainwreck.run.records.base import UNSET, Event, Named, Record
from trainwreck.run.records.call import Call
from trainwreck.run.records.memory import Exit
from trainwreck.run.records.progress import Begin, BlindSpot, End, Log, RunName, Step, VocabularyFile
from trainwreck.run.records.settings import Settings

MAX_LINE_BYTES = 2**24
FIRST_EVENTS = 2048
_FIGURES = ("loss", "grad_norm", "learning_rate", "checksum", "loss_scale", "skipped")
_SAMPLE_BYTES = format.SAMPLE.itemsize
_NO_WORD = Ending("unknown")


class Column:
    """A figure, as it accumulates."""

    def __init__(self) -> None:
        self.steps, self.values = array("q"), array("d")

    def add(self, step: int, value: float) -> None:
        if self.steps and self.steps[-1] >= step:
            if self.steps[-1] == step:
                self.values[-1] = value
            return
        self.steps.append(step)
        self.values.append(value)

    def series(self) -> Series:
        return Series(np.array(self.steps, np.int64), np.array(self.values, np.float64))


@dataclass
class RankLog:
    """One rank's part of one run."""

    stem: Path  # of the process's files
    number: int
    rank: int
    world_size: int
    job: str
    time: float
    settings: dict[str, Any] = field(default_factory=dict)
    measured: defaultdict[str, Column] = field(default_factory=lambda: defaultdict(Column))
    logged: defaultdict[str, Column] = field(default_factory=lambda: defaultdict(Column))
    events: list[Event] = field(default_factory=list)
    blind_spots: dict[str, BlindSpot] = field(default_factory=dict)
    name: RunName | None = None
    vocabulary: str | None = None
    norms_are_shares: bool = False
    damaged: Counter[str] = field(default_factory=Counter)  # the lines of its process, by kind
    sealed: bool = True  # its lines have checksums
    ending: Ending = _NO_WORD
    ended_at_exit: bool = False
    last_step: int = 0
    events_taken: int = 0  # those that were forgotten too
    scrubber: Scrubber = field(default_factory=Scrubber)
    deriver: Deriver = field(default_factory=Deriver)
    _samples: bytearray = field(default_factory=bytearray)
    _sample_counts: Column = field(default_factory=Column)

    def file(self, suffix: str) -> Path:
        return Path(f"{self.stem}{suffix}")

    def take(self, record: Record) -> None:
        match record:
            case Step():
                self._take_step(record)
            case Log():
                self._take_log(record)
            case Settings():
                self.settings |= valid_settings(record.values)
            case RunName():
                self.name = record
            case VocabularyFile():
                self.vocabulary = record.file and Path(record.file).name
            case BlindSpot():
                self.blind_spots[record.part] = record
            case End():
                self.ending = Ending(record.how, record.exception, status=record.status)
                self.ended_at_exit = record.at_exit
            case Event():
                self.events.append(record)
                self.events_taken += 1
            case _:
                raise ValueError("not a line of this file")

    def _take_log(self, record: Log) -> None:
        """After training, a Trainer logs a test set's figures, or its best checkpoint's, under the same names."""
        is_after = self.ending.how == "finished"
        is_apart = is_after and self._evaluated_other_rows(record.step)
        for name, value in record.values.items():
            earlier = self.logged[name].steps if is_after and name in self.logged else None
            if earlier and math.isfinite(value) and (is_apart or earlier[-1] == record.step):
                name = f"after_training/{name}"
            self.logged[name].add(record.step, value)

    def _evaluated_other_rows(self, step: int) -> bool:
        losses = [event for event in self.events if isinstance(event, HeldOutLoss)]
        now, before = ({one.batch for one in losses if (one.step == step) is when} for when in (True, False))
        return bool(now and before and now.isdisjoint(before))

    def _take_step(self, record: Step) -> None:
        step, packed = record.step, binascii.a2b_base64(record.samples or "", strict_mode=True)
        count, torn = divmod(len(packed), _SAMPLE_BYTES)
        if torn or not self.last_step < step < 2**31:
            raise ValueError("not a step that follows the last")
        measured, figures = self.measured, vars(record)
        for name in _FIGURES:  # most of the time of reading goes here, so not through `add`
            if (value := figures[name]) is not None:
                column = measured[name]
                column.steps.append(step)
                column.values.append(value)
        if record.loss is None and count and "loss" in measured and not self.sealed:
            self.damaged[Step.kind] += 1  # format 1 has no other sign that the key was lost
        self.norms_are_shares |= record.grad_norm_is_share
        self._sample_counts.add(step, count)
        self._samples += packed
        self.last_step = step
        if self.ending.how != "unknown":
            self.ending = _NO_WORD  # a plain loop went back to this optimizer

    def take_exit(self, note: Exit) -> None:
        if self.ending.how == "unknown" or (self.ending.how == "finished" and self.ended_at_exit):
            self.ending = replace(self.ending, status=note.status)
        self.ending = replace(
            self.ending, peak_bytes=note.peak_bytes, out_of_memory_kills=note.out_of_memory_kills
        )

    def samples(self) -> NDArray[np.void]:
        stored, counts = np.frombuffer(self._samples, format.SAMPLE), self._sample_counts.series()
        samples = np.empty(len(stored), format.STEP_SAMPLE)
        samples["step"] = np.repeat(counts.steps, counts.values.astype(np.int64))
        for name in format.SAMPLE.names or ():
            samples[name] = stored[name]
        return samples

    def forget_all_but(self, steps: int) -> None:
        dropped = int(sum(self._sample_counts.values[:-steps]))
        del self._samples[: dropped * _SAMPLE_BYTES]
        for column in (*self.measured.values(), *self.logged.values(), self._sample_counts):
            del column.steps[:-steps], column.values[:-steps]
        # What was seen at the start, such as the set-up, is evidence for the whole run.
        recent = [event for event in self.events[FIRST_EVENTS:] if event.step > self.last_step - steps]
        self.events[FIRST_EVENTS:] = recent


def _stored_in(record: Event) -> list[Event]:
    """The measurement whose fields are this record's details."""
    if not isinstance(record, Named) or (isinstance(record, Call) and record.keywords is not None):  # a place
        return []
    kind = KINDS.get(record.name)
    return [validator(kind)(record.details)] if kind and kind.stored_in is type(record) else []


class ProcessLog:
    def __init__(self, path: Path) -> None:
        self.runs: dict[int, RankLog] = {}
        self.damaged = Counter[str]()
        self.stem = path.with_name(path.name.removesuffix(EVENTS_SUFFIX))
        self._path = path
        self._offset = 0
        self._sealed = False  # format 1 has no checksums

    def catch_up(self) -> None:
        try:
            if self._path.stat().st_size == self._offset:
                return
            with self._path.open("rb") as file:
                file.seek(self._offset)
                # A last line with no end is torn, or is being written.
                while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                    self._offset += len(line)
                    self._take(line)
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from error
        if len(line) == MAX_LINE_BYTES:
            raise InputError(f"{self._path} has a line of over {len(line) >> 20} MB, so it is no recording")

    def _take(self, line: bytes) -> None:
        try:
            self._take_record(line, from_json(line))
        except InputError:
            raise
        except DAMAGE:
            self.damaged.update(kinds_of_damaged_line(line))

    def _take_record(self, line: bytes, record: dict[str, Any]) -> None:
        self._sealed = self._sealed or (not self.runs and "crc" in record)
        if self._sealed and not format.is_intact(line):
            raise ValueError("the checksum does not match")
        if record["event"] == "process":
            self._check_version(record["format"])
            return
        if not self._sealed:
            record = format1.migrate(record)
        elif record["event"] not in KINDS:
            return  # a later release measures more
        kind, number = KINDS[record["event"]], record["run"]
        if kind is Begin:
            self._begin(number, validator(Begin)(record))
            return
        if kind is Exit:
            for log in self.runs.values():
                log.take_exit(validator(Exit)(record))
            return
        if number not in self.runs and Begin.kind in self.damaged:
            self._begin(number, Begin(rank=self._rank_in_name(), world_size=1, job=self.stem.name, time=0.0))
        log = self.runs[number]
        record["rank"] = log.rank
        taken = validator(kind)(record)
        log.take(taken if kind is Step else log.scrubber.record(taken))
        if isinstance(taken, Event):
            for measurement in (*_stored_in(taken), *log.deriver.take(taken, log.settings)):
                step = taken.step if measurement.step == UNSET else measurement.step
                log.take(replace(measurement, step=step, rank=log.rank))

    def _begin(self, number: int, begin: Begin) -> None:
        place = begin.rank, begin.world_size, begin.job, begin.time
        self.runs[number] = RankLog(self.stem, number, *place, damaged=self.damaged, sealed=self._sealed)

    def _rank_in_name(self) -> int:
        found = re.search(r"-rank(\d{1,9})", self.stem.name)
        return int(found[1]) if found else 0

    def _check_version(self, version: int) -> None:
        if version > format.VERSION:
            raise InputError(
                f"{self._path} is in recording format {version}, and this trainwreck reads up to "
                f"{format.VERSION}. Upgrade trainwreck."
            )
