"""One thread's training loop: works out which run and which step each pass and each update belongs to."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from trainwreck.recorder.loop import ownership, passes, unfollowed
from trainwreck.recorder.loop.by_hand import MOVES_BEFORE_A_STEP, DoubtfulSteps, WeightsAtBackward
from trainwreck.recorder.loop.driver import Driver, NamedModel
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_recorder import RunRecorder
from trainwreck.recorder.loop.runs import Runs
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import trained_model_of, unwrap, weights_in
from trainwreck.recorder.loop.unfollowed import Unfollowed
from trainwreck.recorder.probes.memory import MIN_SPARE_BYTES
from trainwreck.recorder.process import forward_hook, places
from trainwreck.recorder.process.stop import Stopper
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run.records.progress import BlindSpot, How, RunName

MAX_RECENT_MODULES = 64


class Loop:
    def __init__(self, runs: Runs, stopper: Stopper) -> None:
        self.busy = False  # inside a backward pass, an update, or the recorder's own work
        self.generating = False  # inside a library's `generate`
        self.step_state = StepState()
        self.driver = Driver()
        self.current: RunRecorder | None = None  # in a plain loop, a guess until an optimizer steps
        self.expecting = False  # an optimizer is waiting for its first step
        self._runs, self._stopper = runs, stopper
        self._own: list[RunRecorder] = []  # that have not ended
        self._unfollowed = Unfollowed()
        self._recent: dict[
            weakref.ref[torch.nn.Module], None
        ] = {}  # modules that were called, wrappers and all
        self._stand_ins: dict[RunRecorder, ownership.LooseWeights] = {}
        # For each run, a newer one whose loss goes through its weights.
        self._adversaries: dict[RunRecorder, RunRecorder] = {}
        self._stepped_since_backward: set[int] = set()
        self._weights: WeightsAtBackward | None = None  # while an update by hand may follow
        self._doubtful: DoubtfulSteps | None = None  # while an optimizer holds them, and has never stepped
        self._inside: ForwardCall | None = None
        self.evaluating: RunRecorder | None = None  # which waits for the output of a call without gradients
        self._witness: weakref.ref[torch.nn.Parameter] | None = (
            None  # a parameter that the last backward pass reached
        )

    # The boundaries of a run

    def begin(self, driver: Driver) -> None:
        # A trainer that begins again before it has ended is looking for a batch size that fits.
        self.end("stopped" if self.driver.ends_steps else "finished")
        self.driver = driver
        if driver.ends_steps:
            self._adopt(self._in_progress(), [driver.model])
            self._name(self._in_progress(), set())

    def end(self, how: How, error: BaseException | None = None) -> None:
        run_recorder, step_state = self.current, self.step_state
        if run_recorder is not None and not run_recorder.run.ended:
            with contextlib.suppress(*[RuntimeError] if error else []):  # the device may no longer answer
                self._look_for_an_update_by_hand(may_stop=False)
                if error is None:
                    self._take_doubtful_steps(run_recorder, may_stop=False)
            if error is not None:
                run_recorder.break_off(step_state)
            elif how == "finished" and self.step_state.backward_passes and not run_recorder.run.steps_taken:
                run_recorder.run.cannot_see(unfollowed.no_step(self._unfollowed.passes))
        for run_recorder in self._own:
            run_recorder.end(how, error)
        self._own, self.step_state, self.driver, self.expecting = [], StepState(), Driver(), False
        self._unfollowed, self._weights, self._doubtful = Unfollowed(), None, None

    def end_with(self, error: BaseException | None) -> None:
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        self.end("exception" if failed else "finished", error if failed else None)

    def optimizer_created(self, optimizer: torch.optim.Optimizer) -> None:
        """In a plain loop, a new optimizer means that another run is about to begin."""
        self._runs.optimizers.add(optimizer)
        self.expecting = True
        if threading.current_thread() is not threading.main_thread():
            forward_hook.this_thread_trains()
        if not self.driver.ends_steps and not self.step_state.backward_passes:
            for run_recorder in [run_recorder for run_recorder in self._own if run_recorder.run.steps_taken]:
                run_recorder.end("finished")
                self._own.remove(run_recorder)

    def expect(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        """The user has named what is about to train. The optimizer may be None."""
        self.driver, self.expecting = NamedModel(model), True
        if optimizer is not None:
            self.optimizer_created(optimizer)

    def _in_progress(self) -> RunRecorder:
        if self.current is None or self.current.run.ended:
            self._take_up(self._runs.begin(self.driver))
        assert self.current is not None
        return self.current

    def _take_up(self, run_recorder: RunRecorder) -> None:
        self.current, run_recorder.run.ended = run_recorder, False
        if run_recorder not in self._own:
            self._own.append(run_recorder)

    def _adopt(self, run_recorder: RunRecorder, modules: list[torch.nn.Module]) -> None:
        run_recorder.adopt(trained_model_of(modules), self._runs)
        self._runs.write_early_notes(run_recorder.run)

    def _name(self, run_recorder: RunRecorder, held: set[int]) -> None:
        if (trained_model := run_recorder.run.trained_model) is not None:
            name = ownership.name_of(trained_model, self.driver.model, held)
            script = places.main_script() if self._runs.options.text else None
            run_recorder.run.note(RunName(name=name, script=script, has_arguments=len(sys.argv) > 1))

    def cannot_follow(self, spot: BlindSpot | None) -> None:
        if spot is not None:
            self._in_progress().run.cannot_see(spot)

    # Forward and backward passes

    def before_forward(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ForwardCall | None:
        self._look_for_an_update_by_hand()
        running = self.expecting or self._own
        if not self._runs.last_trained() and not self.step_state.backward_passes:
            transformed = torch._C._are_functorch_transforms_active()
            self.cannot_follow(
                self._unfollowed.transformed_call() if transformed else self._unfollowed.call(module)
            )
        if torch._C._are_functorch_transforms_active():
            return None
        self.step_state.called[type(unwrap(module)[0])] += 1
        if not torch.is_grad_enabled():
            between_steps = not self.step_state.backward_passes and not self.step_state.open_calls
            if self.current and self.current.run.steps_taken and between_steps and not self.generating:
                self.evaluating = self.current
                self.current.before_evaluation(module, args, kwargs)
            return None
        saved_tensors.note_a_forward_pass()
        call = self._inside = passes.open_call(
            module, args, kwargs, self._runs.draws, self._runs.options.may_probe
        )
        if len(self._recent) < MAX_RECENT_MODULES:
            self._recent[call.module] = None
        run_recorder = self._in_progress() if running else None
        self.step_state.open(call, run_recorder.run.memory.spare if run_recorder else MIN_SPARE_BYTES)
        if run_recorder is not None:
            run_recorder.before_forward(self.step_state, call)
        return call

    def after_forward(self, call: ForwardCall, given: tuple[Any, ...], output: object) -> None:
        self._inside = None
        outputs = passes.close_call(call, output)
        if call.trained and self._own:
            self._in_progress().after_forward(self.step_state, call, given, outputs)

    def before_backward(self, loss: torch.Tensor, weight: float = 1.0) -> bool:
        """Whether this pass is part of training."""
        if self._inside is not None:
            self._inside.inputs = None  # a forward pass that differentiates is never run again
            if not ownership.reaches_a_parameter(loss):
                return False
        self._look_for_an_update_by_hand()
        forward_hook.this_thread_trains()
        run_recorder, step_state = self._in_progress(), self.step_state
        witness = self._witness() if self._witness else None
        discarded = bool(step_state.backward_passes) and witness is not None and witness.grad is None
        if discarded:
            run_recorder.read(step_state)
            step_state.start_again()
        calls = passes.calls_behind(step_state, loss)
        called = [module for call in calls if (module := call.module()) is not None]
        if called:
            step_state.wrappers = unwrap(called[0])[1]
        # A run of bare tensors, as of SAC's temperature, keeps them: these modules are the next optimizer's.
        may_be_its_own = called and run_recorder.optimizer is None
        if run_recorder.run.trained_model is None or (
            may_be_its_own and self._stand_ins.pop(run_recorder, None) is not None
        ):
            self._adopt_for_now(run_recorder, called, loss)
        middle = run_recorder.run.trained_model.middle_weight() if run_recorder.run.trained_model else None
        held = middle is not None and middle.grad is not None
        is_scalar = isinstance(loss, torch.Tensor) and loss.numel() == 1
        step_state.add(calls, fetch(loss) if is_scalar else None, weight, held)
        run_recorder.before_backward(step_state, loss)
        self._stepped_since_backward.clear()
        if not self.driver.ends_steps:
            accumulating = not discarded and (
                len(self._runs.optimizers) > 0 or run_recorder.run.steps_taken > 0
            )
            self.cannot_follow(self._unfollowed.backward_pass(accumulating))
        return True

    def _adopt_for_now(
        self, run_recorder: RunRecorder, called: list[torch.nn.Module], loss: torch.Tensor
    ) -> None:
        """Until an optimizer shows which weights it trains."""
        modules = ownership.trained_modules(called, [], None, set())
        if not modules and (weights := ownership.weights_behind(loss)):
            modules = [self._stand_ins.setdefault(run_recorder, ownership.LooseWeights(weights))]
        if modules:
            self._adopt(run_recorder, modules)

    def after_backward(self, returned: Mapping[int, torch.Tensor | None] | None = None) -> None:
        run_recorder, step_state = self._in_progress(), self.step_state
        for other in self._own:  # optimizers may take turns
            if other is not run_recorder:
                other.measure_gradients(step_state, returned)
        run_recorder.measure_gradients(step_state, returned)
        self._expect_an_update_by_hand(run_recorder, returned)
        for call in step_state.micro_batches[-1].calls if self._runs.stepped_in_backward else ():
            call.inputs = None  # the weights are no longer those of this pass
        run_recorder.look_early(step_state, wait=self._weights is not None and self._doubtful is None)
        self._witness = _weight_with_a_gradient(run_recorder) if not self.driver.ends_steps else None
        if self._runs.stepped_in_backward and not self.driver.ends_steps:
            self._runs.stepped_in_backward = False
            self._step_with_no_optimizer(run_recorder)

    # Updates

    def before_update(self, optimizer: torch.optim.Optimizer | None) -> None:
        # A second optimizer that steps on the same backward pass, or one that wraps another, finds nothing new.
        if self.step_state.backward_passes and not self.step_state.updating:
            self._weights = self._doubtful = None
            run_recorder = self._in_progress() if self.driver.ends_steps else self._run_of(optimizer)
            run_recorder.before_update(self.step_state, optimizer)
        elif id(optimizer) in self._stepped_since_backward and not (
            self.step_state.updating or self.driver.ends_steps
        ):
            self.cannot_follow(self._unfollowed.step_without_a_pass())
        self._stepped_since_backward.add(id(optimizer))

    def after_update(self) -> None:
        if not self.driver.ends_steps and self.step_state.updating:
            self.end_step()

    def end_step(self, may_stop: bool = True, sample: Fetched | None = None) -> None:
        run_recorder, step_state, self.step_state = self._in_progress(), self.step_state, StepState()
        self._unfollowed = Unfollowed()
        if self._runs.stages:  # a collator's, or those of a data set that is made as it is read
            self._runs.write_stages(run_recorder.run)
        run_recorder.end_step(step_state, sample)
        if may_stop and self._stopper.is_due(run_recorder.run.steps_taken):
            self.end("stopped")
            self._stopper.stop()

    def _run_of(self, optimizer: torch.optim.Optimizer | None) -> RunRecorder:
        """A plain loop has a run for each optimizer, as a GAN or a cross-validation has."""
        guessed, run_recorder = self._in_progress(), self._runs.by_optimizer.get(optimizer)
        self.expecting = False
        if run_recorder is None:
            taken = guessed.optimizer is not None or guessed.run.steps_taken
            run_recorder = self._runs.by_optimizer[optimizer] = (
                self._runs.begin(self.driver) if taken else guessed
            )
            self._introduce(run_recorder, optimizer)
        elif run_recorder is not guessed and guessed.optimizer is None and not guessed.run.steps_taken:
            guessed.end("finished")  # it began with a new optimizer, and the loop went back to an old one
            self._own.remove(guessed)
        if adversary := self._adversaries.pop(run_recorder, None):
            for one in (run_recorder, adversary):
                one.run.describe({"adversarial": True})
        self._take_up(run_recorder)
        return run_recorder

    def _introduce(self, run_recorder: RunRecorder, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer's first step shows which modules are its own."""
        self._runs.optimizers.add(optimizer)
        run_recorder.optimizer, held = weakref.ref(optimizer), set(map(id, weights_in(optimizer)))
        behind = self.step_state.called_modules()
        recent = [module for reference in self._recent if (module := reference()) is not None]
        modules = ownership.trained_modules(behind, recent, self.driver.model, held)
        if not modules:
            modules = [
                self._stand_ins.setdefault(run_recorder, ownership.LooseWeights(weights_in(optimizer)))
            ]
        trained_model = run_recorder.run.trained_model
        if trained_model is None or trained_model.modules != [unwrap(module)[0] for module in modules]:
            self._adopt(run_recorder, modules)
            self.step_state.norms_by_run.pop(run_recorder, None)
        reached = {id(weight) for module in (*behind, *modules) for weight in module.parameters()}
        for other in self._own:
            if other is not run_recorder and (theirs := other.optimizer and other.optimizer()) is not None:
                self._share_out(run_recorder, held, reached, other, set(map(id, weights_in(theirs))))
        self._name(run_recorder, held)
        self._recent = dict.fromkeys(map(weakref.ref, recent[-MAX_RECENT_MODULES // 2 :]))

    def _share_out(
        self, new: RunRecorder, held: set[int], reached: set[int], old: RunRecorder, theirs: set[int]
    ) -> None:
        assert new.run.trained_model is not None and old.run.trained_model is not None
        theirs_reached = {id(weight) for _, weight in old.run.trained_model.trainable()}
        if (theirs - held) & reached or (held - theirs) & theirs_reached:
            self._adversaries[old] = new  # treat it as a GAN if both optimizers keep stepping
        new.run.trained_model.leave_out(theirs - held)
        old.run.trained_model.leave_out(held - theirs)
        self.step_state.norms_by_run.pop(new, None)

    # Updates by hand

    def _expect_an_update_by_hand(
        self, run_recorder: RunRecorder, returned: Mapping[int, torch.Tensor | None] | None
    ) -> None:
        run, self._weights = run_recorder.run, None
        if run_recorder.optimizer is not None or self.driver.ends_steps or self.step_state.engine:
            return
        if run.trained_model is None or run.trained_model.sharded or self._runs.stepped_in_backward:
            return
        self._weights = run.guard("weights", WeightsAtBackward, run.trained_model, returned)
        if not run.steps_taken and self._doubtful is None:
            held = {
                id(weight) for optimizer in list(self._runs.optimizers) for weight in weights_in(optimizer)
            }
            if any(id(weight) in held for _, weight in run.trained_model.trainable()):
                self._doubtful = DoubtfulSteps()

    def _look_for_an_update_by_hand(self, may_stop: bool = True) -> None:
        if self._weights is None:
            return
        run_recorder, step_state = self._in_progress(), self.step_state
        assert run_recorder.run.trained_model is not None
        due = run_recorder.passes_per_step <= step_state.backward_passes
        last = step_state.micro_batches[-1].scaled_loss
        worth_a_read = due or last is None or last.arrived
        if not (self._weights.were_written() or (worth_a_read and self._weights.have_moved())):
            return
        if self._doubtful is None:
            self._step_with_no_optimizer(run_recorder, may_stop)
            return
        self._weights = None
        self._doubtful.add(step_state, run_recorder.run.trained_model)
        if len(self._doubtful.steps) >= MOVES_BEFORE_A_STEP:
            self._take_doubtful_steps(run_recorder, may_stop)

    def _take_doubtful_steps(self, run_recorder: RunRecorder, may_stop: bool) -> None:
        steps, self._doubtful = self._doubtful.confirm() if self._doubtful else [], None
        for step_state, sample in steps:
            step_state.open_calls, self.step_state = self.step_state.open_calls, step_state
            self._step_with_no_optimizer(run_recorder, may_stop, sample)

    def _step_with_no_optimizer(
        self, run_recorder: RunRecorder, may_stop: bool = True, sample: Fetched | None = None
    ) -> None:
        self._weights = self._doubtful = None
        if not run_recorder.run.steps_taken:
            self._name(run_recorder, set())
        waiting = list(self.step_state.open_calls)  # already the next step's
        run_recorder.before_update(self.step_state, None)
        self.end_step(may_stop, sample)
        self.step_state.open_calls.extend(waiting)


def _weight_with_a_gradient(run_recorder: RunRecorder) -> weakref.ref[torch.nn.Parameter] | None:
    model = run_recorder.run.trained_model
    weight = model.middle_weight() if model and not model.sharded else None  # FSDP hides gradients
    return weakref.ref(weight) if weight is not None and weight.grad is not None else None
