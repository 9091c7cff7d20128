"""Counts lengths, cut answers and repeated answers: of the whole data set under `check`, or else of what is fed."""

import time
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from hashlib import blake2b
from statistics import median_low
from typing import Any, Literal, NamedTuple

import numpy as np

from trainwreck.recorder.batches.batch import HostBatch
from trainwreck.recorder.batches.draws import Draw
from trainwreck.recorder.batches.tensors import fetch_batch, named_tensors
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.loop.trained_model import traits_of
from trainwreck.recorder.probes.generators import undisturbed_generators
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.batch.special_tokens import decoded, special_tokens_of
from trainwreck.recorder.records.data.files import DataFiles
from trainwreck.run.measurements.dataset import DatasetCounts, RepeatedAnswer
from trainwreck.run.tokens import IGNORED, Grid

MOST_ROWS, MOST_SECONDS = 500_000, 60  # of the whole data set
MOST_FED = 8192  # different rows, past which a sample of them is counted
ROWS_AT_A_TIME, TOKENS_AT_A_TIME = 64, 2**17
RECENT_BATCHES = 16
FIRST_COUNT = 8  # steps
ENDING_TOKENS = 3  # a template may put a newline or two after its terminator
QUOTED_TOKENS = 64
WORTH_A_SEARCH = 4  # rows with one answer


class _Row(NamedTuple):
    length: int
    number: int | None = None
    answer: int | None = None  # its hash, in a row with labels
    has_prompt: bool = False
    has_ended: bool = False  # in a special token
    is_open: bool = False  # it has not, and its labels run to its end


class Census:
    """Of distinct rows. It keeps the tokens of none but the commonest answer."""

    def __init__(self, special: Sequence[int]) -> None:
        self.scope: Literal["all", "sampled", "fed"] = "fed"
        self._is_special = np.zeros(max(special, default=0) + 2, bool)  # the last stands for every higher id
        self._is_special[list(special)] = True
        self._rows: dict[int, _Row] = {}  # by their hashes
        self._one_in = 1  # a row is counted if this divides its hash
        self._duplicates = 0
        self._answers: Counter[int] = Counter()
        self._commonest: Grid | None = None
        self._most = 1

    def add(self, batch: HostBatch, rows: Sequence[int] | None) -> None:
        """For a batch with a label for each target token. `rows` number its sequences, where that is known."""
        assert batch.labels is not None
        bounds = batch.bounds()
        numbers = rows if rows is not None and len(rows) == len(bounds) else [None] * len(bounds)
        for (sequence, start, end), row in zip(bounds, numbers, strict=True):
            ids, labels = batch.ids[sequence, start:end], batch.labels[sequence]
            labels = labels[labels != IGNORED] if batch.has_target else labels[start:end]
            content = ids.tobytes() + labels.tobytes() if ids.size or row is None else b"%d" % row
            # Python's own hash would give two equal runs different samples.
            mark = int.from_bytes(blake2b(content, digest_size=8).digest(), "little")
            if mark in self._rows:
                self._duplicates += 1
            elif mark % self._one_in == 0:
                self._rows[mark] = self._read(labels, batch.has_target, row)

    def thin_out(self, most: int) -> None:
        """Early and late rows stay equally likely to be counted, however long the run is."""
        while len(self._rows) > most:
            self._one_in *= 2
            self._rows = {mark: row for mark, row in self._rows.items() if mark % self._one_in == 0}
            self._answers = Counter(row.answer for row in self._rows.values() if row.answer is not None)
            left = 0 if self._commonest is None else self._answers[hash(self._commonest.tobytes())]
            self._most, self._commonest = (left, self._commonest) if left > 1 else (1, None)

    def _read(self, labels: Grid, has_source: bool, row: int | None) -> _Row:
        length, target = len(labels), labels[labels != IGNORED]
        if not len(target):
            return _Row(length)
        special = self._is_special.take(target, mode="clip").nonzero()[0].tolist()
        turns = [place for place in special if place < len(target) - ENDING_TOKENS]
        answer = target[turns[-1] + 1 :] if turns and turns[-1] else target
        key = hash(answer.tobytes())
        self._answers[key] += 1
        if self._answers[key] > self._most:
            self._most, self._commonest = self._answers[key], answer
        ending = labels[: np.flatnonzero(labels != IGNORED)[-1] + 1][-ENDING_TOKENS:]  # not an earlier turn's
        has_ended = bool(self._is_special.take(ending[ending != IGNORED], mode="clip").any())
        has_prompt = has_source or len(answer) < length - 1
        return _Row(length, row, key, has_prompt, has_ended, not has_ended and bool(labels[-1] != IGNORED))

    def counts(self, tokenizer: Any, files: DataFiles, batches: int, repeated_batches: int) -> DatasetCounts:
        rows = self._rows.values()
        longest = max(row.length for row in rows)
        shorter = [row for row in rows if row.answer is not None and row.length < longest]
        commonest = None
        if (answer := self._commonest) is not None:
            commonest = self._repeated(answer, tokenizer, files)
        return DatasetCounts(
            scope=self.scope,
            rows=len(rows),
            one_in=self._one_in,
            duplicates=0 if self.scope == "fed" else self._duplicates,
            without_labels=sum(row.answer is None for row in rows),
            with_prompt=sum(row.has_prompt for row in rows),
            median_length=median_low(row.length for row in rows),
            longest=longest,
            cut=sum(row.is_open and row.length == longest for row in rows),
            shorter=len(shorter),
            shorter_ended=sum(row.has_ended for row in shorter),
            unique_answers=sum(count == 1 for count in self._answers.values()),
            commonest=commonest,
            batches=batches,
            repeated_batches=repeated_batches,
        )

    def _repeated(self, answer: Grid, tokenizer: Any, files: DataFiles) -> RepeatedAnswer:
        quoted, place, key = answer[:QUOTED_TOKENS], None, hash(answer.tobytes())
        numbers = [row.number for row in self._rows.values() if row.answer == key and row.number is not None]
        if tokenizer is not None and self._most >= WORTH_A_SEARCH:
            words = quoted[~self._is_special.take(quoted, mode="clip")]
            place = files.first_of_several_lines(decoded(tokenizer, words.tolist()))
        return RepeatedAnswer(
            rows=self._most,
            tokens=len(answer),
            first_row=min(numbers, default=None),
            text=None if tokenizer is None else decoded(tokenizer, quoted.tolist()),
            file=place[0] if place else None,
            line=place[1] if place else None,
        )


class DatasetObserver(Observer):
    """Writes `DatasetCounts` whenever the number of steps has doubled, and at the end."""

    part = "data"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._census: Census | None = None
        self._recent: deque[Hashable] = deque(maxlen=RECENT_BATCHES)
        self._batches = self._repeated = self._written = 0

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        run = self.run
        call = next((call for call in micro.calls if call.batch and call.module() is not None), None)
        if call is None or call.batch is None or run.writer.rank or not _has_token_labels(call.batch):
            return self.sleep_until() if self._census is None and run.nth_step > 1 else None
        if self._census is None:
            model = call.model
            if not (traits_of(model).causal or traits_of(model).encoder_decoder):
                return self.sleep_until()
            special = special_tokens_of(run, model).reserved
            # Only a run that is thrown away may read more of the data, which can run any code of the user's.
            may_read_all = run.options.probes and run.options.max_steps and not run.options.experiment
            whole = _count_all(call.draw, call.batch, Census(special)) if may_read_all and call.draw else None
            self._census = whole or Census(special)
        mark = call.fed and call.fed.fingerprint
        self._batches += 1
        self._repeated += mark in self._recent
        self._recent.append(mark)
        if self._census.scope == "fed":
            self._census.add(call.batch, call.draw.rows if call.draw else None)
            self._census.thin_out(MOST_FED)
        return None

    def after_update(self, step_state: StepState) -> None:
        step, is_whole = self.run.nth_step, self._census and self._census.scope != "fed"
        if step.bit_count() == 1 and (step >= FIRST_COUNT or is_whole):
            self._write(self.run.next_step)

    def end(self) -> None:
        self._write(self.run.next_step - 1)

    def _write(self, step: int) -> None:
        if self._census and self._written < self._batches:
            self._written = self._batches
            tokenizer = self.run.tokenizer if self.run.options.text else None
            counts = self._census.counts(tokenizer, self.run.data_files, self._batches, self._repeated)
            self.run.note(counts.at(step))


def _has_token_labels(batch: HostBatch) -> bool:
    """Labels that copy the inputs, or an encoder-decoder's. Those of a tagger or a classifier are no text."""
    labels = batch.labels
    if labels is None or batch.has_target:
        return batch.has_target
    return labels.shape == batch.ids.shape and bool(((labels == batch.ids) | (labels == IGNORED)).all())


def _count_all(draw: Draw, first: HostBatch, census: Census) -> Census | None:
    """In random order, so that what fits the time limit is a fair sample."""
    if draw.indices is None or draw.collator() is None or not draw.is_sized:
        return None
    order = np.random.default_rng(0).permutation(len(draw.dataset))[:MOST_ROWS]
    size = int(np.clip(TOKENS_AT_A_TIME // max(first.ids.size // len(draw.indices), 1), 1, ROWS_AT_A_TIME))
    size = len(draw.indices) if first.other_inputs else size  # images and audio take memory
    deadline, done = time.monotonic() + MOST_SECONDS, 0
    with undisturbed_generators():  # so that the steps which follow are those of the real run
        while done < len(order) and time.monotonic() < deadline:
            rows = order[done : done + size].tolist()
            if (batch := _batch_of(draw, rows, first.has_target)) is None:
                return None  # the run meets the same fault by itself, or the model is fed something else
            census.add(batch, rows if draw.rows == draw.indices else None)
            done += len(rows)
    census.scope = "all" if done == len(draw.dataset) else "sampled"
    return census if done else None


def _batch_of(draw: Draw, rows: list[int], encoder_decoder: bool) -> HostBatch | None:
    data = draw.dataset
    try:
        items = data.__getitems__(rows) if hasattr(data, "__getitems__") else [data[row] for row in rows]
        fed = fetch_batch(named_tensors(draw.collator()(items)))
    except Exception:
        return None
    batch = fed and HostBatch(fed, fed.labels, encoder_decoder)
    return batch if batch and _has_token_labels(batch) else None
