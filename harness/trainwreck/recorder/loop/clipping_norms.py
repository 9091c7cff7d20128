"""Takes the gradient norms that clipping computes anyway, which saves a pass over all the gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.process import forward_hook
from trainwreck.recorder.tensors.measures import GradientNorms, gradient_norms
from trainwreck.recorder.tensors.transfer import fetch


class ClippingNorms:
    """They stand in for the recorder's own while the two were equal, bit for bit, at the last sampled step.

    So a run that changes its gradients before it clips them, or clips by another norm or in half precision, is
    always measured. So is a plain loop, which may skip the clipping of a step that it finds bad.
    """

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._equal_for: list[str] = []  # the parameters that had a gradient then
        self._heard: GradientNorms | None = None

    @property
    def stand_in(self) -> bool:
        return bool(self._equal_for) and not self._run.is_sampled and not forward_hook.other_threads_train()

    def are_wanted(self, step_state: StepState) -> bool:
        run, model = self._run, self._run.trained_model
        if not run.driver.ends_steps or model is None or model.sharded or step_state.scaler is not None:
            return False
        is_the_first = self._heard is None and step_state.backward_passes > 0 and not step_state.updating
        return (
            is_the_first
            and (bool(self._equal_for) or run.is_sampled)
            and not forward_hook.other_threads_train()
        )

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only for the length of the call, since torch.compile knows the function by its identity."""
        original = torch.linalg.vector_norm

        def vector_norm(*args: Any, **kwargs: Any) -> Any:
            torch.linalg.vector_norm = original
            self._heard = self._run.guard("clipping", self._norms_in, *args[:1])
            return original(*args, **kwargs)

        torch.linalg.vector_norm = vector_norm
        try:
            yield
        finally:
            torch.linalg.vector_norm = original

    def _norms_in(self, stack: torch.Tensor | None = None) -> GradientNorms | None:
        """Clipping stacks the gradients' norms, and takes the norm of that. It has changed nothing yet."""
        model = self._run.trained_model
        assert model is not None
        names = [name for name, weight in model.trainable() if weight.grad is not None]
        order_is_known = names == self._equal_for or not self.stand_in
        if order_is_known and stack is not None and stack.shape == (len(names),):
            return GradientNorms(names, fetch(stack))
        return gradient_norms(model, None) if self.stand_in else None

    def settle(self, own: GradientNorms | None) -> GradientNorms | None:
        """The step's norms, just before its update."""
        heard, self._heard = self._heard, None
        if self.stand_in and own is None:
            self._equal_for = self._equal_for if heard else []
            return heard
        self._equal_for = own.names if own and heard and own.norms == heard.norms else []
        return own
