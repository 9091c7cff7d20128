"""Follows a sample of the gradient from the backward passes that compute it to the optimizer that is given it.

Hooks on a few weights read the real backward passes, so nothing has to be reproduced and no memory is needed.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.hooks import unserializable_hook

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import weights_in
from trainwreck.recorder.probes.gradient_replay import PART, Replay, packed, sample_of, values_of
from trainwreck.recorder.probes.replay import ProbesAreOff
from trainwreck.recorder.process import forward_hook
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.cadence import is_a_milestone
from trainwreck.recorder.tensors.measures import SKETCHED_VALUES, spread_out
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run.records.gradients import GradientSample

# Step 2 is the first at which LoRA's A has a gradient, and at which one that was never zeroed shows.
FIRST_STEPS = (2, 8)
INTERVAL = 256
MAX_PASSES = 1024
MAX_SECOND_LOOKS = 2
SAME_DIRECTION = 1 - 1e-9  # a squared cosine


class _Tap:
    def __init__(self, name: str, weight: torch.Tensor, run: RunState) -> None:
        self.name, self.weight = name, weakref.ref(weight)
        self.heard: list[tuple[Fetched | None, ...]] = []
        self._arriving: tuple[Fetched | None, ...] = ()
        self._address: int | None = None  # of `.grad` after the last pass

        def guarded(listener: Callable[[torch.Tensor], None]) -> Callable[[torch.Tensor], None]:
            @unserializable_hook
            @torch._disable_dynamo
            def hook(tensor: torch.Tensor) -> None:
                if len(self.heard) < MAX_PASSES and not forward_hook.is_capturing():
                    run.guard(GradientCheck.part, listener, tensor)

            return hook

        self.handles = [
            weight.register_hook(guarded(self._arrives)),
            weight.register_post_accumulate_grad_hook(guarded(self._was_added)),
        ]
        # Ours go first, to see the gradient before the script's hooks change it.
        for hooks in (weight._backward_hooks, weight._post_accumulate_grad_hooks):
            for key in list(hooks)[:-1]:
                hooks[key] = hooks.pop(key)

    @property
    def grad(self) -> torch.Tensor | None:
        return getattr(self.weight(), "grad", None)

    def _arrives(self, gradient: torch.Tensor) -> None:
        """Also under `torch.autograd.grad`, which adds nothing to `.grad`."""
        self._arriving = sample_of(self.grad), sample_of(gradient)

    def _was_added(self, weight: torch.Tensor) -> None:
        if self._arriving:
            self.heard.append((*self._arriving, sample_of(weight.grad)))
            self._arriving, self._address = (), _address(weight.grad)

    def passes(self) -> NDArray[Any]:
        """For each, or else zeros for one: `.grad` before it, the gradient that it computed, and `.grad` after it."""
        return np.array(
            [list(map(values_of, one)) for one in self.heard] or np.zeros((1, 3, SKETCHED_VALUES))
        )

    def was_set_by_hand(self, by_a_wrapper: bool) -> bool:
        """Gradient surgery sets each task's gradient aside before it combines them. DDP assigns `.grad` too."""
        was_assigned = self.heard and self.grad is not None and _address(self.grad) != self._address
        return not self.passes()[1:, 0].any(axis=1).all() or bool(was_assigned and not by_a_wrapper)

    def totals(self) -> list[NDArray[Any]]:
        """Since `.grad` was last zeroed: what it held already, what was computed, and what rounding added."""
        passes = self.passes()
        zeroed = np.flatnonzero(~passes[:, 0].any(axis=1))
        before, gradient, after = passes[zeroed.max(initial=0) :].swapaxes(0, 1)
        rounding = (after - before - gradient).sum(axis=0)
        is_hooked = getattr(self.weight(), "_backward_hooks", None)
        return [before[0], gradient.sum(axis=0), np.zeros_like(rounding) if is_hooked else rounding]


def _glimpse(gradient: torch.Tensor | None) -> Fetched | None:
    """A sample in fewer operations, since one is taken at every step."""
    if (
        gradient is None
        or gradient.is_sparse
        or not gradient.is_contiguous()
        or gradient.numel() < SKETCHED_VALUES
    ):
        return sample_of(gradient)
    stride = gradient.numel() // SKETCHED_VALUES
    return fetch(gradient.as_strided((1, SKETCHED_VALUES), (0, (stride - 1) | 1)))


def _address(gradient: torch.Tensor) -> int | None:
    return gradient.data_ptr() if type(gradient) is torch.Tensor and not gradient.is_sparse else None


def _own_loss(step_state: StepState) -> tuple[weakref.ref[torch.nn.Module], str, float] | None:
    """The module that returned the step's loss, the name of that output, and the loss scale."""
    calls = step_state.micro_batches[0].calls if step_state.micro_batches else []
    name = calls[0].loss_output if len(calls) == 1 else None
    if name is None or (name != "loss" and calls[0].shapes.get(name) != ()):
        return None
    return calls[0].module, name, step_state.scale


class GradientCheck(Observer):
    """Writes `GradientSample` at a few steps. Ranks choose the same ones, by the gradient that they share.

    Where the model returns its own loss, ever fewer of them get a `Replay` too. One that disagrees gets a second look.
    """

    part = "gradient-probe"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._taps: list[_Tap] = []
        self._held: set[int] | None = None
        self._latest: Fetched | None = None
        self._last_gradient = np.zeros(SKETCHED_VALUES)
        self._repeated_at: int | None = None  # the step that asked for the coming probe
        self._asked_at, self._pause = 0, 4
        self._loss: tuple[weakref.ref[torch.nn.Module], str, float] | None = (
            None  # of the step before the probe
        )
        self._replay: Replay | None = None
        self._second_looks: list[int] = []  # steps

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        if self._taps and self._loss and not step_state.backward_passes and len(step_state.open_calls) == 1:
            module, loss, scale = self._loss
            if module() is call.module() and call.inputs is not None:
                weights, again = [tap.weight() for tap in self._taps], self.run.nth_step in self._second_looks
                self._replay = self.run.guard(PART, Replay, self.run, call, loss, scale, weights, again)

    def after_forward(
        self, step_state: StepState, call: ForwardCall, outputs: Mapping[str, torch.Tensor]
    ) -> None:
        if self._replay and self._replay.call is call:
            self._replay.hear(outputs)

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        trained_model = self.run.trained_model
        if not self.run.options.may_probe:
            raise ProbesAreOff
        if step_state.engine is not None:
            raise CannotSee(f"{step_state.engine.name} keeps the gradients in flat partitions")
        if trained_model is not None and trained_model.sharded:
            raise CannotSee("the weights are sharded, and no rank holds a whole gradient")
        if self._held is None and optimizer is not None:
            self._held = set(map(id, weights_in(optimizer)))
        if taps := self._taps:
            replay = self._replay
            self.end()
            with np.errstate(invalid="ignore", over="ignore"):
                self.run.note(self._sample_of(taps, step_state, updated=optimizer is None))
                if replay and step_state.micro_batches[0].calls == [replay.call]:
                    self._compare(replay, taps)
        self._latest = _glimpse(getattr(trained_model and trained_model.middle_weight(), "grad", None))

    def _sample_of(self, taps: list[_Tap], step_state: StepState, updated: bool) -> GradientSample:
        """Once the weights are `updated`, `.grad` may be zero again."""
        if not any(tap.heard for tap in taps):
            return GradientSample(
                gave_up="no backward pass added to the `.grad` of the weights that were followed"
            )
        applied = [tap.passes()[-1, 2] if updated else values_of(sample_of(tap.grad)) for tap in taps]
        left_over, computed, rounding = map(packed, zip(*(tap.totals() for tap in taps), strict=True))
        return GradientSample(
            repeated_at=self._repeated_at,
            tensors=[tap.name for tap in taps],
            applied=packed(applied),
            computed=computed,
            left_over=left_over,
            rounding=rounding,
            by_hand=all(tap.was_set_by_hand(bool(step_state.wrappers)) for tap in taps),
        )

    def _compare(self, replay: Replay, taps: list[_Tap]) -> None:
        first_pass = np.array([tap.passes()[0, 1] for tap in taps])
        disagrees = self.run.guard(PART, replay.compare, [tap.name for tap in taps], first_pass)
        if disagrees and len(self._second_looks) < MAX_SECOND_LOOKS:
            self._second_looks.append(self.run.nth_step + 1)

    def after_update(self, step_state: StepState) -> None:
        trained_model, following = self.run.trained_model, self.run.nth_step + 1
        self._look_for_a_repeat()
        is_due = following in (*FIRST_STEPS, self._asked_at, *self._second_looks) or following % INTERVAL == 0
        if not is_due or trained_model is None:
            return
        # A replay takes as long as a step, and a backward pass that was sound seldom turns faulty.
        is_routine = following % INTERVAL == 0 and not is_a_milestone(following)
        self._loss = None if is_routine else _own_loss(step_state)
        usable = [(name, one) for name, one in trained_model.trainable() if one.numel() and one.requires_grad]
        usable = [(name, weight) for name, weight in usable if weight.is_floating_point()]
        own = [(name, weight) for name, weight in usable if id(weight) in (self._held or ())]
        self._taps = [_Tap(name, weight, self.run) for name, weight in spread_out(own or usable)]

    def _look_for_a_repeat(self) -> None:
        """A new batch never gives the same gradient as the last one, so that asks for a probe."""
        last, values, nth_step = self._last_gradient, values_of(self._latest), self.run.nth_step
        self._last_gradient, self._repeated_at = values, None
        if nth_step < self._asked_at + self._pause or not 0 < (square := values @ values) < math.inf:
            return
        if (values @ last) ** 2 > SAME_DIRECTION * square * (last @ last):
            self._repeated_at, self._asked_at, self._pause = self.run.next_step, nth_step + 1, self._pause * 4

    def end(self) -> None:
        taps, self._taps, self._replay = self._taps, [], None
        for tap in taps:
            for handle in tap.handles:
                handle.remove()
