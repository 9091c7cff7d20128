"""Takes one run through the moments of each step: measures it, tells its observers, and writes it down.

An ordinary step reads from the device twice: just before the update, and just after it.
"""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from trainwreck.recorder.batches.draws import Draws
from trainwreck.recorder.loop import passes, settings
from trainwreck.recorder.loop.clipping_norms import ClippingNorms
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import TrainedModel
from trainwreck.recorder.probes.nan_watch import NanWatch
from trainwreck.recorder.process import endings, libraries
from trainwreck.recorder.process.guard import CannotSee, Guard
from trainwreck.recorder.records.base import Observers
from trainwreck.recorder.records.standard import OBSERVERS
from trainwreck.recorder.tensors.measures import already_unscaled, checksum_of, gradient_norms, weight_sample
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run.records.progress import How

REFRESH_INTERVAL = 64  # steps between looks for weights that were frozen or replaced
STATES_AT_UNFREEZING = 16


class RunRecorder:
    def __init__(self, run: RunState, draws: Draws, process_guard: Guard, only_curves: bool) -> None:
        self.run, self._draws, self._process_guard = run, draws, process_guard
        self.passes_per_step = 0
        self.optimizer: weakref.ref[torch.optim.Optimizer] | None = None
        self.clipping_norms = ClippingNorms(run)
        self._nan_watch = NanWatch(run)
        extra = [kind for library in libraries.loaded for kind in library.observers]
        self._at_start = {part: one for library in libraries.loaded for part, one in library.at_start.items()}
        for part in (*self._at_start, *(kind.part for kind in (*OBSERVERS, *extra))) if only_curves else ():
            why = "it follows many runs of a few steps each, which were checked"
            run.guard.give_up(part, CannotSee(why, "Check it alone."))
        self._observers = Observers(run, (*OBSERVERS, *extra))

    def adopt(self, trained_model: TrainedModel, runs: Any) -> None:
        self.run.adopt(trained_model, runs)
        self._observers.tell("begin")
        if not self.run.steps_taken:
            for part, measure in self._at_start.items():
                self.run.note(self.run.guard(part, measure, self.run))

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        self.run.guard("batches", passes.note_last_batch, self.run, step_state, self._draws, call)
        self._observers.tell("before_forward", step_state, call)

    def after_forward(
        self,
        step_state: StepState,
        call: ForwardCall,
        given: tuple[Any, ...],
        outputs: dict[str, torch.Tensor],
    ) -> None:
        self.run.guard("sample-loss", passes.take_losses, self.run, call, given, outputs)
        self.run.guard("nan-graph", self._nan_watch.after_forward, call, outputs)
        self._observers.tell("after_forward", step_state, call, outputs)

    def before_evaluation(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._observers.tell("before_evaluation", module, [*args, kwargs], self._draws.waiting())

    def after_evaluation(self, output: object) -> None:
        self._observers.tell("after_evaluation", output)

    def before_backward(self, step_state: StepState, loss: torch.Tensor) -> None:
        run, micro = self.run, step_state.micro_batches[-1]
        run.guard("sample-loss", passes.take_losses_behind, run, micro.calls, loss)
        if run.trained_model is not None:
            if (
                not run.steps_taken
                and not micro.index
                and run.options.may_probe
                and not run.trained_model.sharded
            ):
                run.guard("room", run.memory.measure, run.trained_model, loss, micro.input_bytes)
            run.guard("nan-graph", self._nan_watch.before_backward, micro, loss, run.trained_model)
        self._observers.tell("before_backward", step_state, micro.calls, loss)

    def measure_gradients(
        self, step_state: StepState, returned: Mapping[int, torch.Tensor | None] | None
    ) -> None:
        """After a backward pass that is likely to be the step's last, and so before any clipping."""
        run = self.run
        if run.trained_model is None or step_state.engine is not None:
            return
        if run.trained_model.has_unfrozen():
            run.trained_model.refresh(keep_frozen=True)
            run.describe(run.guard("settings", settings.trainable_settings, run.trained_model))
            if len(run.unfrozen_at) < STATES_AT_UNFREEZING:
                run.unfrozen_at.append(run.next_step)
                self._observers.rouse("state")
        elif run.steps_taken % REFRESH_INTERVAL == 0 and step_state.backward_passes == 1:
            run.trained_model.refresh()
        if step_state.backward_passes >= self.passes_per_step and not self.clipping_norms.stand_in:
            norms = run.guard("gradients", gradient_norms, run.trained_model, step_state.loss_scale, returned)
            step_state.norms = step_state.norms_by_run[self] = norms

    def look_early(self, step_state: StepState, wait: bool) -> None:
        """A loop may skip the update of a step that it finds bad, or make its updates unseen."""
        if self in step_state.norms_by_run and (wait or self._nan_watch.is_known_to_be_bad(step_state)):
            self.read(step_state)

    def read(self, step_state: StepState) -> None:
        for micro in step_state.micro_batches:
            if not micro.was_read:
                micro.was_read = True
                self.run.guard("batches", passes.read, self.run, self._draws, micro)
                self._observers.tell("after_read", step_state, micro)
        self.run.note(self.run.guard("nan-origin", self._nan_watch.look, step_state))

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        """With no optimizer, the update has already been made."""
        run, step_state.updating = self.run, True
        step_state.norms = self.clipping_norms.settle(step_state.norms_by_run.get(self))
        if not run.steps_taken:
            run.describe({"wrappers": step_state.wrappers, "grad_scaler": step_state.scaler is not None})
            if optimizer is None:
                self._observers.do_without_an_optimizer()
            else:
                run.describe(run.guard("settings", settings.optimizer_settings, optimizer))
        if optimizer is not None:
            step_state.rates = [
                fetch(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None
            ]
            if run.trained_model is not None and step_state.norms is None and step_state.engine is None:
                # The step is shorter than the last, as at an epoch's end. Clipping may have come first.
                scale = None if already_unscaled(step_state.scaler, optimizer) else step_state.loss_scale
                step_state.norms = run.guard("gradients", gradient_norms, run.trained_model, scale)
        self.read(step_state)
        self._observers.tell("before_update", step_state, optimizer)

    def end_step(self, step_state: StepState, sample: Fetched | None = None) -> None:
        """`sample` is of the weights after this step, where they have moved on since."""
        run = self.run
        if not step_state.updating:
            self.before_update(step_state, None)
        if sample is None and run.trained_model:
            sample = run.guard("weights", weight_sample, run.trained_model)
        of_the_engine = run.guard("gradients", step_state.engine.figures) if step_state.engine else None
        figures = self._figures(step_state) | (of_the_engine or {})
        if run.trained_model is not None:
            checksum, run.trained_weights = checksum_of(sample), sample
            figures["checksum"] = None if run.trained_model.sharded else checksum
            run.note(
                run.guard("nan-origin", self._nan_watch.after_update, step_state, run.trained_model, checksum)
            )
        self._observers.tell("after_update", step_state)
        run.steps_taken += 1
        self._observers.wake(run.nth_step)
        run.writer.step(run.next_step, run.steps_taken, step_state, figures)
        self.passes_per_step = step_state.backward_passes
        run.next_step += 1
        run.ended = False
        run.report_blind_spots(self._process_guard)

    def _figures(self, step_state: StepState) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "loss": step_state.loss,
            "grad_norm": None,
            "learning_rate": step_state.learning_rate,
        }
        if step_state.norms is not None:
            figures["grad_norm"] = step_state.norms.total
            figures["grad_norm_is_share"] = (
                self.run.trained_model is not None and self.run.trained_model.sharded
            )
        if step_state.scaler is not None:
            overflowed = step_state.norms is not None and not math.isfinite(step_state.norms.total)
            figures |= {"loss_scale": step_state.scale, "skipped": overflowed}
        return figures

    def break_off(self, step_state: StepState) -> None:
        """The script has raised in the middle of this step. The device may no longer answer."""
        try:
            if step_state.open_calls:
                passes.note_last_batch(
                    self.run, step_state, self._draws, step_state.open_calls[-1], wait=True
                )
            if step_state.backward_passes and not step_state.updating:
                self.read(step_state)
        except RuntimeError:
            return

    def let_go_if_over(self) -> None:
        """A loop can take a run up again only with its optimizer. Without that, a sweep's memory would grow."""
        if self.run.ended and (self.optimizer is None or self.optimizer() is None):
            self._observers = Observers(self.run, ())

    def end(self, how: How, error: BaseException | None = None) -> None:
        if not self.run.ended:
            self.run.ended = True
            self._observers.tell("end")
            self.run.report_blind_spots(self._process_guard)
            endings.end(self.run.writer.heartbeat, how, error)
