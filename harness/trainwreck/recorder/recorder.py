"""Takes what the taps hear, and works out which run and which step it belongs to."""

import functools
import multiprocessing.util
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import torch

from trainwreck.recorder import passes, settings
from trainwreck.recorder.batches.draws import Draws
from trainwreck.recorder.batches.rows import rows_for
from trainwreck.recorder.brake import Brake
from trainwreck.recorder.calls import Call
from trainwreck.recorder.guard import CannotSee, Guard
from trainwreck.recorder.integrations.pytorch import forward
from trainwreck.recorder.integrations.transformers.tokenizers import tokenizer_for
from trainwreck.recorder.integrations.trl.formatter import check_formatter
from trainwreck.recorder.integrations.trl.source import Source
from trainwreck.recorder.journal import Journal, place_in_job
from trainwreck.recorder.options import Options
from trainwreck.recorder.store.files import ProcessFiles
from trainwreck.recorder.subject import Subject, unwrap
from trainwreck.recorder.training import Training
from trainwreck.recorder.window import Window
from trainwreck.run.events.base import Record
from trainwreck.run.events.progress import How, Log

P = ParamSpec("P")
T = TypeVar("T")

MAX_RUNS = 1000
MAX_EARLY_NOTES = 64


def guarded(
    method: Callable[Concatenate["Recorder", P], T],
) -> Callable[Concatenate["Recorder", P], T | None]:
    """The last line of defence: a fault that no smaller part caught ends the recording, not the run."""

    @functools.wraps(method)
    def safely(self: "Recorder", /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        return self.guard("steps", method, self, *args, **kwargs)

    return safely


class Recorder:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.guard = Guard()
        self.window = Window()
        self.draws = Draws()
        self.busy = False  # inside a backward pass, an update or a probe
        self.trainer: Any = None  # while its `train` runs
        self.tokenizer: Any = None  # where the user named one
        self.sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()
        self._files: ProcessFiles | None = None
        self._runs: list[Training] = []
        self._run: Training | None = None
        self._trainer_run: Training | None = None  # the latest; its trainer may still log an evaluation
        self._handler: Callable[[], Any] = lambda: None  # that trainer's callbacks
        self._under_trainer = False
        self._expecting = False  # an optimizer is waiting for its first step
        self._holders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._by_optimizer: weakref.WeakKeyDictionary[Any, Training] = weakref.WeakKeyDictionary()
        self._thread: threading.Thread | None = None
        self._brake = Brake(options)
        self._early_notes: deque[Record] = deque(maxlen=MAX_EARLY_NOTES)

    def owns_this_thread(self) -> bool:
        """Other threads run DataParallel's replicas, or load data."""
        if self._thread is None or not self._thread.is_alive():
            return True
        return self._thread is threading.current_thread()

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """No forward pass, backward pass or update in here is recorded."""
        was_busy, self.busy = self.busy, True
        try:
            with forward.paused():
                yield
        finally:
            self.busy = was_busy

    def _begin(self) -> Training:
        if len(self._runs) >= MAX_RUNS:
            raise CannotSee(f"only the first {MAX_RUNS} runs of a process are recorded")
        if self._files is None:
            self._files = ProcessFiles(self.options, place_in_job()[0])
            if multiprocessing.parent_process():  # a forked child never runs `atexit`
                multiprocessing.util.Finalize(None, lambda: self.close(sys.exception()), exitpriority=0)
        self.guard.blind_spots = {}
        journal = Journal(self._files, len(self._runs), self.options.text)
        self._run = Training(journal, self.options, self.guard, self.occupied)
        self._runs.append(self._run)
        return self._run

    def _run_in_progress(self) -> Training:
        return self._run if self._run is not None and not self._run.ended else self._begin()

    @guarded
    def optimizer_created(self) -> None:
        """In a plain loop, a new optimizer means that another run is about to begin."""
        self._expecting = True
        if not self._under_trainer and self._run is not None and self._run.steps_taken:
            self._run.end("finished")

    @guarded
    def before_forward(self, module: Any, args: Any, kwargs: Any) -> Call | None:
        if self.busy or not (self._expecting or self._is_running()):
            return None
        return passes.open_call(self._run_in_progress(), self.window, self.draws, module, args, kwargs)

    def _is_running(self) -> bool:
        return self._run is not None and not self._run.ended

    @guarded
    def after_forward(self, call: Call, output: Any) -> None:
        if self._run is not None:
            passes.close_call(self._run, self.window, call, output)

    @guarded
    def before_backward(self, loss: Any, weight: float) -> None:
        run, window = self._run_in_progress(), self.window
        self._thread = threading.current_thread()
        calls = passes.calls_behind(window, loss)
        modules = list(dict.fromkeys(module for call in calls if (module := call.module()) is not None))
        if modules:
            window.wrappers = unwrap(modules[0])[1]
            if run.subject is None:
                self._adopt(run, [unwrap(module)[0] for module in modules], None)
        if window.scaler is not None and not window.backward_passes:
            window.scale = window.scaler.get_scale()
        if window.probe and run.subject:
            run.guard("gradient-probe", window.probe.before_backward, run.subject)
        samples = run.guard("batches", passes.samples_of, run, calls, loss, window.backward_passes)
        is_scalar = isinstance(loss, torch.Tensor) and loss.numel() == 1
        window.add(loss.item() * weight / window.scale if is_scalar else None, calls, samples)
        run.before_backward(window, calls, loss)
        for call in calls:
            call.batch = None

    def _adopt(self, run: Training, modules: list[Any], tokenizer: Any) -> Any:
        tokenizer = self.tokenizer or getattr(tokenizer, "tokenizer", tokenizer)
        if not hasattr(tokenizer, "get_vocab"):
            tokenizer = run.guard("text", tokenizer_for, self, settings.vocab_size(modules[0]))
        run.adopt(Subject(modules), tokenizer)
        self._write_early_notes(run)
        return tokenizer

    @guarded
    def after_backward(self) -> None:
        run, window = self._run_in_progress(), self.window
        if window.probe:
            run.guard("gradient-probe", window.probe.recompute, window.micro_batches[-1].calls)
        run.after_backward(window)
        run.observers.tell("after_backward", window)

    @guarded
    def before_update(self, optimizer: Any) -> None:
        # A second optimizer that steps on the same backward pass, or one that wraps another, finds nothing new.
        if self.window.backward_passes and not self.window.updating:
            run = self._run_in_progress() if self._under_trainer else self._run_of(optimizer)
            run.before_update(self.window, optimizer)

    def _run_of(self, optimizer: Any) -> Training:
        """A plain loop has a run for each optimizer, as a GAN or a cross-validation has."""
        guessed = self._run_in_progress()
        if optimizer not in self._by_optimizer:
            self._by_optimizer[optimizer] = self._begin() if guessed.steps_taken else guessed
        run = self._run = self._by_optimizer[optimizer]
        self._expecting = False
        if run is not guessed:
            self.window.norms = self.window.probe = None
            run.ended = False
        if run.subject is None:
            called = [call.module() for micro in self.window.micro_batches for call in micro.calls]
            modules = [unwrap(module)[0] for module in dict.fromkeys(called) if module is not None]
            self._adopt(run, modules or [self._holders.setdefault(optimizer, _holder_of(optimizer))], None)
        return run

    def after_update(self, optimizer: Any) -> None:
        if not self._under_trainer and self.window.updating:
            self._end_step()

    def _end_step(self) -> None:
        window, self.window = self.window, Window()
        if self._run is not None:
            self.guard("steps", self._run.end_step, window)
        if self._brake.is_due(self._run.steps_taken if self._run else 0):
            self.stop()

    def stop(self) -> NoReturn:
        self._end_runs("stopped", None)
        self._brake.stop()

    def begin_trainer_run(self, handler: Any, arguments: Any, state: Any) -> None:
        self.guard.blind_spots.pop("steps", None)
        self.guard("steps", self._begin_trainer_run, handler, arguments, state)

    def _begin_trainer_run(self, handler: Any, arguments: Any, state: Any) -> None:
        # A trainer that begins again inside one `train` is looking for a batch size that fits.
        self._end_runs("stopped" if self._under_trainer else "finished", None)
        run = self._trainer_run = self._begin()
        trainer = self.trainer
        self.window, self._handler, self._under_trainer = Window(), weakref.ref(handler), True
        run.next_step = state.global_step + 1
        described = run.guard("settings", settings.trainer_settings, trainer, arguments, state) or {}
        run.describe(described)
        if trainer is not None:
            run.trainer, run.source = trainer, self.sources.get(trainer)
        given = getattr(handler, "processing_class", None) or getattr(handler, "tokenizer", None)
        given = given or getattr(getattr(trainer, "data_collator", None), "tokenizer", None)
        tokenizer = self._adopt(run, [unwrap(handler.model)[0]], given)
        if trainer is None:
            return
        source, paired = run.source, described.get("objective") in ("dpo", "reward")
        run.rows = run.guard("rows", rows_for, trainer, source, tokenizer, paired) or run.rows
        if source and (
            found := run.guard("formatter", check_formatter, source, tokenizer, self.options.text)
        ):
            run.note(found)

    def end_trainer_step(self, handler: Any) -> None:
        if self._under_trainer and handler is self._handler():
            self._end_step()

    def end_trainer_run(self, error: BaseException | None) -> None:
        if self._under_trainer:
            self.close(error)
        self.window, self._under_trainer, self._expecting = Window(), False, False

    @guarded
    def logged(self, handler: Any, step: int, values: Mapping[str, Any]) -> None:
        run = self._trainer_run
        if run is not None and handler is self._handler() and run.journal.rank == 0:
            numbers = {name: float(value) for name, value in values.items() if isinstance(value, int | float)}
            run.journal.write(Log(step=step, values=numbers))

    def last_trained(self) -> Training | None:
        return next((run for run in reversed(self._runs) if run.steps_taken), None)

    def aside(self, part: str, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Do a tap's own work, guarded and unrecorded."""
        with self.occupied():
            result = self.guard(part, work, *args, **kwargs)
        if self._run is not None:
            self._run.report_blind_spots()
        return result

    def note(self, event: Record, *, for_next_run: bool = False) -> None:
        """Write an event from outside a step: at the last step that was taken, or else at the first to come."""
        run = None if for_next_run else self.last_trained()
        if run is not None:
            run.note(event.at(run.next_step - 1))
        elif self._run is not None and self._run.subject is not None and not self._run.ended:
            self._run.note(event)
        else:
            self._early_notes.append(event)

    def _write_early_notes(self, run: Training) -> None:
        while self._early_notes:
            self.guard("notes", run.note, self._early_notes.popleft())

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if self._early_notes and (run := self._run or self.guard("steps", self._begin)):
            run.next_step = max(run.next_step - 1, 1)
            self._write_early_notes(run)
        self._end_runs("exception" if error else "finished", error)

    def _end_runs(self, how: How, error: BaseException | None) -> None:
        for run in self._runs:
            self.guard("ending", run.end, how, error)


def _holder_of(optimizer: Any) -> Any:
    """Stands in for a model that was never called as a module, as in a loop that is compiled whole."""
    holder = torch.nn.Module()
    for number, weight in enumerate(weight for group in optimizer.param_groups for weight in group["params"]):
        holder._parameters[f"parameter_{number}"] = weight
    return holder
