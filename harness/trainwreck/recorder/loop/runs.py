"""The runs of one process, and the events that belong to none of their steps."""

import re
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from trainwreck.recorder.batches.draws import Draws
from trainwreck.recorder.loop.driver import Driver
from trainwreck.recorder.loop.run_recorder import RunRecorder
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.process.guard import CannotSee, Guard
from trainwreck.recorder.process.options import Options
from trainwreck.recorder.process.places import Places, here
from trainwreck.recorder.records.data.files import DataFiles
from trainwreck.recorder.store.files import ProcessFiles
from trainwreck.recorder.store.writer import RunWriter, place_in_job
from trainwreck.run.measurements.context import LibraryWarning, WarningsHeard
from trainwreck.run.records.base import Record
from trainwreck.run.records.data import Data

MAX_RUNS, RECENT_RUNS = 1000, 16
SHORT_RUNS, SHORT_STEPS = 32, 5
MAX_EARLY_NOTES = 64
MAX_OF_A_KIND = 16
MAX_WARNINGS = 64
_AFTER_TRAINING = {"clip", "evaluation", "generate", "load", "merge", "model", "save"}  # roles of places


class Runs:
    def __init__(self, options: Options, guard: Guard) -> None:
        self.options, self.guard = options, guard
        self.all: list[RunRecorder] = []
        self.draws, self.data_files = Draws(), DataFiles()
        self.places = Places(options.text)
        self._warnings: set[str] = set()
        self._early_warnings: deque[LibraryWarning] = deque()
        self.stages: dict[Hashable, Data] = {}  # of the data pipeline, for the next run to take a step
        self.tokenizer: Any = None  # where the user named one
        self.optimizers = weakref.WeakSet[torch.optim.Optimizer]()  # all that are known, stepped or not
        self.by_optimizer = weakref.WeakKeyDictionary[torch.optim.Optimizer, RunRecorder]()
        self.stepped_in_backward = False  # an optimizer has, perhaps on one of autograd's threads
        self._files: ProcessFiles | None = None
        self._beginning = threading.Lock()
        self._early_notes: deque[Record] = deque(maxlen=MAX_EARLY_NOTES)
        self._calls: Counter[Hashable] = Counter()
        self._told: defaultdict[tuple[RunState | None, str], set[Hashable]] = defaultdict(set)

    def begin(self, driver: Driver) -> RunRecorder:
        with self._beginning:
            if len(self.all) >= MAX_RUNS:
                raise CannotSee(f"only the first {MAX_RUNS} runs of a process are recorded")
            for earlier in self.all[-RECENT_RUNS:-1]:
                earlier.let_go_if_over()
            self._files = self._files or ProcessFiles(self.options, place_in_job()[0])
            writer = RunWriter(self._files, len(self.all), self.options.text)
            run = RunState(writer, self.options, driver, self.places, self.data_files)
            self.all.append(RunRecorder(run, self.draws, self.guard, only_curves=self._is_an_inner_loop()))
            return self.all[-1]

    def _is_an_inner_loop(self) -> bool:
        """As in meta-learning. A run's first steps cost the most, and here there would be no others."""
        recent = self.all[-SHORT_RUNS:]
        return len(recent) == SHORT_RUNS and all(one.run.steps_taken <= SHORT_STEPS for one in recent)

    def change(self, options: Options) -> None:
        if self.options.text and not options.text:
            self.places = Places(keep_text=False)
            self._early_warnings.clear()
            self._early_notes.clear()
        self.options, self._files = options, None

    def last_trained(self) -> RunState | None:
        return next(
            (run_recorder.run for run_recorder in reversed(self.all) if run_recorder.run.steps_taken), None
        )

    def note(self, event: Record) -> None:
        """Write an event from outside a step: at the last step that was taken, or else at the first to come."""
        if run := self.last_trained():
            run.note(event.at(run.next_step - 1))
        elif self.all and (run := self.all[-1].run).trained_model is not None and not run.ended:
            run.note(event)
        else:
            self._early_notes.append(event)

    def note_if_new(self, event: Record, gist: Hashable = None) -> None:
        """For calls that a script may make thousands of times. By default the `gist` is the whole event."""
        told = self._told[self.last_trained(), event.kind]
        gist = repr(event) if gist is None else gist
        if gist not in told and len(told) < MAX_OF_A_KIND:
            told.add(gist)
            self.note(event)

    def is_worth_a_record(self, call: Hashable, first: int) -> bool:
        """The `first` such calls from each line of the user's code, and then every 2^n-th."""
        run, place = self.last_trained(), here("call", keep_text=False)
        key = run, run and run.ended, place and (place.file, place.line), call
        self._calls[key] += 1
        return self._calls[key] <= first or self._calls[key].bit_count() == 1

    def note_a_place(self, role: str, things: Iterable[object] = ()) -> None:
        """A run takes the places that made it at its first step. Later calls belong to the run before them."""
        place = self.places.reached(role, things)
        if place and role in _AFTER_TRAINING and self.last_trained():
            self.note_if_new(place, (role, place.file, place.line))

    def note_a_stage(self, stage: Data, key: Hashable = None) -> None:
        """One with the `key` of an earlier one replaces it. A stage alone begins no run."""
        self.stages[key or object()] = stage
        if len(self.stages) > MAX_EARLY_NOTES:
            del self.stages[next(iter(self.stages))]

    def write_stages(self, run: RunState) -> None:
        stages, self.stages = self.stages, {}
        for stage in stages.values():
            run.note(stage)

    def note_a_warning(self, warning: LibraryWarning) -> None:
        """A warning alone begins no run."""
        gist = re.sub(r"\d+", "", warning.message[:80])
        if gist not in self._warnings and len(self._warnings) < MAX_WARNINGS:
            self._warnings.add(gist)
            if self.all and self.all[-1].run.trained_model is not None:
                self.note(warning)
            else:
                self._early_warnings.append(warning)

    def write_early_notes(self, run: RunState) -> None:
        if self.options.text:
            run.guard("notes", run.note, WarningsHeard())
        run.guard("notes", self.write_stages, run)
        while self._early_warnings:
            run.guard("notes", run.note, self._early_warnings.popleft())
        while self._early_notes:
            run.guard("notes", run.note, self._early_notes.popleft())

    def write_what_is_left(self) -> None:
        """A script that only loads or generates gets a run with no step."""
        if self._early_notes or (not self.all and "steps" in self.guard.blind_spots):
            run = (self.all[-1] if self.all else self.begin(Driver())).run
            run.next_step = max(run.next_step - 1, 1)
            self.write_early_notes(run)
        if self.all:  # such as that there were more runs than are recorded
            self.all[-1].run.report_blind_spots(self.guard)
