"""What an observer is, and how a run tells its observers what happens."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import torch

from trainwreck.recorder.batches.draws import Draw
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.records.cadence import is_a_milestone, steps_to_the_next


class Observer:
    """Follows one run on one rank, and writes events with `run.note`. Override the hooks that matter.

    A fault in an observer switches it off, and becomes the blind spot `part`. Raise CannotSee for a known limit.
    Until `after_read`, a step's tensors may be on a GPU: `fetch` what you need, and take its `value` from then on.
    """

    part: ClassVar[str]
    needs_optimizer: ClassVar[bool] = False  # otherwise `before_update` may be given None

    def __init__(self, run: RunState) -> None:
        self.run = run
        self.wakes_at: float = 0

    def sleep_until(self, nth_step: float = math.inf) -> None:
        """From the next step on, skip all hooks except `end` until `run.nth_step` is this."""
        self.wakes_at = nth_step

    def sleep_until_sampled(self, or_next: bool = False) -> None:
        if not (or_next and is_a_milestone(self.run.next_step)):
            self.sleep_until(self.run.nth_step + steps_to_the_next(self.run.nth_step, self.run.next_step))

    def begin(self) -> None:
        """`run.trained_model` and `run.tokenizer` are known. In a plain loop that is after the first forward pass."""

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        """Any outermost call with gradients enabled. It may never be trained on."""

    def after_forward(
        self, step_state: StepState, call: ForwardCall, outputs: Mapping[str, torch.Tensor]
    ) -> None:
        """Only where an output has a gradient."""

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        """The loss still has its graph. `step_state.micro_batches[-1]` is this pass."""

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        """Once for each backward pass, just before the update. Its calls now have their `batch` and `draw`."""

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        """The gradients are as the optimizer gets them, but for a GradScaler that has yet to unscale."""

    def after_update(self, step_state: StepState) -> None:
        """`run.next_step` and `run.nth_step` are still this step's. The gradients may be gone."""

    def before_evaluation(self, module: torch.nn.Module, given: list[object], draws: Sequence[Draw]) -> None:
        """An outermost call of any module without gradients, between two steps or after the last.

        `draws` are the batches that it may have been given.
        """

    def after_evaluation(self, output: object) -> None:
        """What that call returned."""

    def end(self) -> None:
        """The run has ended, perhaps with no step. A plain loop can take it up again."""


_HOOKS = [name for name in vars(Observer) if name.startswith(("begin", "before_", "after_"))]


class Observers:
    """Calls only the hooks that are overridden, of the observers that are awake."""

    def __init__(self, run: RunState, kinds: Iterable[type[Observer]]) -> None:
        self._run = run
        self._all = [observer for kind in kinds if (observer := run.guard(kind.part, kind, run))]
        self._unfinished = self._all
        self._awake: list[Observer] | None = None
        self._listening: dict[str, list[Observer]] = {"end": self._all}
        self.wake(1)

    def wake(self, nth_step: int) -> None:
        awake = [observer for observer in self._unfinished if observer.wakes_at <= nth_step]
        if awake != self._awake:
            self._awake = awake
            self._unfinished = [one for one in self._unfinished if one.wakes_at < math.inf]
            for hook in _HOOKS:
                unset = getattr(Observer, hook)
                self._listening[hook] = [one for one in awake if getattr(type(one), hook) is not unset]

    def rouse(self, part: str) -> None:
        """For the rest of this step."""
        for observer in self._unfinished:
            if observer.part == part and observer.wakes_at < math.inf:
                observer.sleep_until(0)
        self.wake(self._run.nth_step)

    def tell(self, hook: str, *details: Any) -> None:
        guard = self._run.guard
        for observer in self._listening[hook]:
            guard(observer.part, getattr(observer, hook), *details)
            if observer.part in guard.blind_spots and observer.wakes_at < math.inf:
                observer.sleep_until()
                with suppress(Exception):  # its part is off already, and the others must go on
                    observer.end()  # so that it takes its hooks off

    def do_without_an_optimizer(self) -> None:
        why = "the weights are not updated by the `step` of a torch.optim optimizer"
        for part in ("optimizer", *(observer.part for observer in self._all if observer.needs_optimizer)):
            self._run.guard.give_up(part, CannotSee(why, "Use one, such as torch.optim.SGD."))
