"""One run as it happens: a model, an optimizer, and the steps that they take."""

import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from trainwreck.recorder import attach, endings, settings
from trainwreck.recorder.batches.rows import DrawnRows, Rows
from trainwreck.recorder.calls import Call
from trainwreck.recorder.guard import Guard
from trainwreck.recorder.integrations.peft.adapter_setup import AdapterSetup
from trainwreck.recorder.integrations.transformers.best_checkpoint import BestCheckpoint
from trainwreck.recorder.integrations.transformers.terminator import Terminator
from trainwreck.recorder.integrations.trl.source import Source
from trainwreck.recorder.journal import Journal
from trainwreck.recorder.measures import gradient_norms, weight_checksum
from trainwreck.recorder.observers import data, update
from trainwreck.recorder.observers.base import Observers
from trainwreck.recorder.observers.update.resume import Resumption
from trainwreck.recorder.options import Options
from trainwreck.recorder.probes.gradient import GradientProbe, Schedule
from trainwreck.recorder.probes.nan_watch import NanWatch
from trainwreck.recorder.store.vocabulary import store_vocabulary
from trainwreck.recorder.subject import Subject
from trainwreck.recorder.window import Window
from trainwreck.run.events.base import Record
from trainwreck.run.events.progress import BlindSpot, How, VocabularyFile
from trainwreck.run.events.settings import Settings

REFRESH_INTERVAL = 64  # steps between looks for weights that were unfrozen or replaced


class Training:
    def __init__(
        self,
        journal: Journal,
        options: Options,
        guard: Guard,
        unheard: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.journal, self.options, self.guard, self.unheard = journal, options, guard, unheard
        self.settings: dict[str, Any] = {}
        self.tokenizer: Any = None
        self.source: Source | None = None  # the data set that a trl trainer was given
        self._trainer: Callable[[], Any] = lambda: None
        self.subject: Subject | None = None
        self.rows: Rows = DrawnRows()
        self.next_step = 1
        self.steps_taken = 0
        self.loss_is_readable = False  # from its autograd graph, which makes the logits needless
        self.ended = False
        self._micro_batches_per_step = 0
        self._schedule = Schedule()
        self._nan_watch = NanWatch(options.probes)
        self._reported_blind_spots: set[str] = set()
        self.observers = Observers(
            self, (*data.OBSERVERS, *update.OBSERVERS, AdapterSetup, Resumption, BestCheckpoint, Terminator)
        )

    @property
    def nth_step(self) -> int:
        """Of the step in the making, from 1 even in a resumed run."""
        return self.steps_taken + 1

    @property
    def trainer(self) -> Any:
        return self._trainer()

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)

    def note(self, event: Record) -> None:
        """Write an event, by default for the step in the making."""
        self.journal.write(event.at(self.next_step))

    def describe(self, values: dict[str, Any] | None) -> None:
        self.settings |= values or {}
        self.journal.write(Settings(values=values or {}))

    def adopt(self, subject: Subject, tokenizer: Any) -> None:
        self.subject, self.tokenizer = subject, tokenizer
        self.journal.pulse.follow(subject.modules)
        self.describe(self.guard("settings", settings.model_settings, subject))
        if not subject.sharded:
            self.describe({"first_checksum": self.guard("weights", weight_checksum, subject)})
        if tokenizer is not None:
            self.describe(self.guard("settings", settings.tokenizer_settings, tokenizer))
            if self.options.text:
                name = self.guard("text", store_vocabulary, tokenizer, self.journal.files)
                self.journal.write(VocabularyFile(file=name))
        self.observers.tell("begin")

    def probe_if_due(self) -> GradientProbe | None:
        due = self._schedule.due(self.nth_step)
        possible = "gradient-probe" not in self.guard.blind_spots
        return GradientProbe(self._schedule.repeated_at) if due and possible else None

    def before_backward(self, window: Window, calls: list[Call], loss: Any) -> None:
        if self.subject is not None:
            self.guard(
                "nan-graph", self._nan_watch.before_backward, window.micro_batches[-1], loss, self.subject
            )
        self.observers.tell("before_backward", window, calls, loss)

    def after_backward(self, window: Window) -> None:
        """Measure here, before any clipping, where this is likely to be the step's last backward pass."""
        if self.subject is None or window.engine is not None:
            return
        if self.steps_taken % REFRESH_INTERVAL == 0 and window.backward_passes == 1:
            self.subject.refresh()
        if window.backward_passes >= self._micro_batches_per_step:
            window.norms = self.guard("gradients", gradient_norms, self.subject, window.scale)
            self._note(self.guard("nan-origin", self._nan_watch.look, window, self.guard))

    def before_update(self, window: Window, optimizer: Any) -> None:
        window.updating = True
        rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        window.learning_rate = max(rates, default=None)
        if not self.steps_taken:
            self.describe(self.guard("settings", settings.optimizer_settings, optimizer))
            self.describe({"wrappers": window.wrappers, "grad_scaler": window.scaler is not None})
        if self.subject is not None and window.norms is None and window.engine is None:
            # The step is shorter than the last, as at an epoch's end. Clipping may have come first.
            scale = 1.0 if _already_unscaled(window.scaler, optimizer) else window.scale
            window.norms = self.guard("gradients", gradient_norms, self.subject, scale)
        if window.probe and "gradient-probe" not in self.guard.blind_spots:
            self._note(self.guard("gradient-probe", window.probe.result))
        if self.subject is not None and self.options.probes:
            self.guard("gradient-probe", self._schedule.observe, self.nth_step, self.next_step, self.subject)
        self._note(self.guard("nan-origin", self._nan_watch.before_update, window, self.guard))
        self.observers.tell("before_update", window, optimizer)

    def end_step(self, window: Window) -> None:
        figures = self._figures(window)
        if self.subject is not None:
            checksum = self.guard("weights", weight_checksum, self.subject)
            figures["checksum"] = None if self.subject.sharded else checksum
            self._note(self.guard("nan-origin", self._nan_watch.after_update, self.subject, checksum))
        self.observers.tell("after_update", window)
        self.steps_taken += 1
        self.observers.wake(self.nth_step)
        if window.norms is not None:
            self.journal.layers(self.next_step, self.steps_taken, window.norms)
        if window.engine is not None:
            self.guard.blind_spots["gradient-probe"] = "DeepSpeed keeps the gradients in flat partitions"
        self.journal.step(self.next_step, window, figures)
        self._micro_batches_per_step = window.backward_passes
        self.next_step += 1
        self.ended = False
        self.report_blind_spots()

    def _figures(self, window: Window) -> dict[str, float | None]:
        figures = {"loss": window.loss, "grad_norm": None, "learning_rate": window.learning_rate}
        if window.norms is not None:
            figures["grad_norm"] = window.norms.total
            if self.subject is not None and self.subject.sharded:
                figures["grad_norm_is_share"] = True
        if window.scaler is not None:
            overflowed = window.norms is not None and not math.isfinite(window.norms.total)
            figures |= {"loss_scale": window.scale, "skipped": overflowed}
        if window.engine is not None:
            figures |= self.guard("gradients", _engine_figures, window.engine) or {}
        return figures

    def end(self, how: How, error: BaseException | None = None) -> None:
        if not self.ended:
            self.ended = True
            self.observers.tell("end")
            self.report_blind_spots()
            endings.end(self.journal.pulse, how, error)

    def report_blind_spots(self) -> None:
        for part, why in (attach.untapped | self.guard.blind_spots).items():
            if part not in self._reported_blind_spots:
                self._reported_blind_spots.add(part)
                self.journal.write(
                    BlindSpot(part=part, why=why, failed=why.startswith("the recorder failed"))
                )

    def _note(self, event: Record | None) -> None:
        if event:
            self.note(event)


def _already_unscaled(scaler: Any, optimizer: Any) -> bool:
    state = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def _engine_figures(engine: Any) -> dict[str, float | None]:
    norm = engine.get_global_grad_norm()
    figures = {"grad_norm": None if norm is None or norm < 0 else float(norm)}
    if engine.fp16_enabled():
        figures |= {
            "loss_scale": float(engine.optimizer.cur_scale),
            "skipped": bool(engine.optimizer.overflow),
        }
    return figures
