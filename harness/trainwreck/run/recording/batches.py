"""Reads the batches that a recording kept, a step at a time."""

import functools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic_core import from_json

from trainwreck.run import format
from trainwreck.run.folder import BATCHES_SUFFIX, STATE_SUFFIX
from trainwreck.run.recording.process import MAX_LINE_BYTES, RankLog
from trainwreck.run.recording.validation import DAMAGE, validator
from trainwreck.run.recording.vocabulary import Vocabulary
from trainwreck.run.records.progress import KeptBatch, LastBatch, MicroBatch
from trainwreck.run.samples import Batches, DamagedBatch, Sample, SampleColumns, Token, answer_span, by_share

T = TypeVar("T")
_LINE_START = re.compile(rb'\{"run": ?(\d{1,9}), ?"step": ?(\d{1,9}),')


@dataclass(frozen=True)
class State:
    write_error: str | None = None  # why the process stopped writing, if it did
    last_batch: LastBatch | None = None  # that it fed to this run
    damaged: bool = False  # whether it stopped writing cannot be told


def read_state(log: RankLog) -> State:
    try:
        with log.file(STATE_SUFFIX).open("rb") as file:
            header, line = file.readline(MAX_LINE_BYTES), file.readline(MAX_LINE_BYTES)
    except OSError:
        return State()
    try:
        write_error = None if json.loads(header) == {} else validator(str)(_read(header, log)["write_error"])
    except DAMAGE:
        return State(damaged=bool(header))
    try:
        record = _read(line, log)
        batch = validator(LastBatch)(record)
        format.unpack(batch.micro_batches[0].samples, format.SAMPLE)
    except DAMAGE:  # a live process rewrites this line as we read, and it only adds detail to a finding
        return State(write_error)
    return State(write_error, batch if record.get("run") == log.number else None)


def _read(line: bytes, log: RankLog) -> Any:
    if log.sealed and not format.is_intact(line):
        raise ValueError("the checksum does not match")
    return from_json(line)


class StoredBatches(Batches):
    def __init__(self, logs: Sequence[RankLog]) -> None:
        self._ranks = [_RankBatches(log) for log in logs]

    def steps(self) -> Sequence[int]:
        return sorted({step for rank in self._ranks for step in rank.places})

    def samples(self, step: int) -> Sequence[Sample]:
        return by_share([pair for rank in self._ranks for pair in rank.read(step, rank.samples)])

    def columns(self, decoded: Collection[str]) -> Iterator[SampleColumns]:
        for step in self.steps():
            for rank in self._ranks:
                with suppress(DamagedBatch):
                    yield from rank.read(step, functools.partial(rank.columns, step, decoded))

    def decode(self, ids: Sequence[int]) -> str | None:
        return next((rank.vocabulary.text(ids) for rank in self._ranks if rank.vocabulary), None)


class _RankBatches:
    def __init__(self, log: RankLog) -> None:
        self._log = log
        self._has_stray_lines = False  # damaged ones, which may be any step's

    @functools.cached_property
    def places(self) -> dict[int, tuple[Path, int]]:
        """The file and offset of each kept step."""
        places = {}
        if self._log.ending.how in ("exception", "unknown") and (last := read_state(self._log).last_batch):
            places[last.step] = (self._log.file(STATE_SUFFIX), format.STATE_HEADER_BYTES)
        for path in self._log.file(BATCHES_SUFFIX).glob("*.jsonl"):
            places |= {step: (path, offset) for step, offset in self._lines(path)}
        return places

    def _lines(self, path: Path) -> Iterator[tuple[int, int]]:
        with suppress(OSError), path.open("rb") as file:
            offset = 0
            for line in file:
                start = _LINE_START.match(line)
                if not line.endswith(b"\n"):
                    return
                if not start or (self._log.sealed and not format.is_intact(line)):
                    self._has_stray_lines = True
                elif int(start[1]) == self._log.number:
                    yield int(start[2]), offset
                offset += len(line)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary | None:
        with suppress(OSError, *DAMAGE):
            if name := self._log.vocabulary:
                return validator(Vocabulary)(_read(self._log.stem.with_name(name).read_bytes(), self._log))
        return None

    def read(self, step: int, parse: Callable[[MicroBatch], Iterator[T]]) -> list[T]:
        if step not in self.places and not self._has_stray_lines:
            return []
        try:
            path, offset = self.places[step]
            with path.open("rb") as file:
                file.seek(offset)
                line = file.readline()
            batch = validator(KeptBatch)(_read(line, self._log))
            return [part for micro_batch in batch.micro_batches for part in parse(micro_batch)]
        except OSError:  # a live run deletes old batches
            return []
        except DAMAGE as error:
            raise DamagedBatch(f"the batch of step {step} is damaged in the recording.") from error

    def columns(self, step: int, decoded: Collection[str], batch: MicroBatch) -> Iterator[SampleColumns]:
        figures = format.unpack(batch.samples, format.SAMPLE)
        texts: list[str | None] = []
        targets: list[str | None] = []
        predictions: list[str | None] = []
        if decoded and batch.tokens and (vocabulary := self.vocabulary):
            tokens = format.unpack(batch.tokens, format.TOKEN)
            ids, supervised = tokens["id"].tolist(), tokens["supervised"].tolist()
            for index, (start, end) in enumerate(pairwise([0, *np.cumsum(figures["length"]).tolist()])):
                labels = list(compress(ids[start:end], supervised[start:end])) if "target" in decoded else []
                if "end_label" in batch.answers:
                    own = {name: values[index] for name, values in batch.answers.items()}
                    labels = ids[start:end][answer_span(own, "label")]
                    predictions.append(vocabulary.text(ids[start:end][answer_span(own, "prediction")]))
                texts.append(vocabulary.text(ids[start:end]) if end > start and "text" in decoded else None)
                targets.append(vocabulary.text(labels) if labels else None)
        yield SampleColumns(step, self._log.rank, figures, batch.answers, texts, targets, predictions)

    def samples(self, micro_batch: MicroBatch) -> Iterator[tuple[float | None, Sample]]:
        """Each with what it adds to the step's loss."""
        if micro_batch.tokens is None and self._log.vocabulary:
            raise ValueError("a recording that keeps text has tokens")
        figures = format.unpack(micro_batch.samples, format.SAMPLE)
        tokens = format.unpack(micro_batch.tokens or "", format.TOKEN)
        parts = np.split(tokens, np.cumsum(figures["length"])[:-1]) if len(figures) else []
        notes = (
            micro_batch.notes if isinstance(micro_batch.notes, list) else [micro_batch.notes] * len(figures)
        )
        columns = zip(figures.tolist(), notes, parts, *micro_batch.answers.values(), strict=True)
        for entry, note, part, *answers in columns:
            _, loss, supervised, *_, flags = entry
            measured = bool(flags & format.MEASURED)
            shown = self._tokens(part, measured)
            text = "".join(token.text for token in shown) if shown and self.vocabulary else None
            named = dict(zip(micro_batch.answers, answers, strict=True))
            more = {"tokens": shown, "other_inputs": micro_batch.other_inputs, "answers": named}
            sample = Sample.of(self._log.rank, entry, note, text, **more)
            yield (loss * (1 if flags & format.PER_SEQUENCE else supervised) if measured else None), sample

    def _tokens(self, tokens: Any, measured: bool) -> list[Token]:
        ids = tokens["id"].tolist()
        texts = self.vocabulary.texts(ids) if self.vocabulary else [f"<{token}>" for token in ids]
        measured = measured and bool(tokens["loss"].any())
        return [
            Token(token, text, supervised, loss if supervised and measured else None)
            for (token, loss, supervised), text in zip(tokens.tolist(), texts, strict=True)
        ]
