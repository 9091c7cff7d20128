"""Takes the gradient norms that clipping computes anyway, which saves a pass over all the gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.process import forward_hook
from trainwreck.recorder.tensors.measures import GradientNorms, stacked


class ClippingNorms:
    """They stand in for the recorder's own while the two were equal, bit for bit, at the last sampled step.

    So a run that changes its gradients before it clips them, or clips by another norm or in half precision, is
    always measured. So is a plain loop, which may skip the clipping of a step that it finds bad.
    """

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._were_equal = False
        self._heard: GradientNorms | None = None

    @property
    def stand_in(self) -> bool:
        return self._were_equal and not self._run.is_sampled and not forward_hook.other_threads_train()

    def are_wanted(self, step_state: StepState) -> bool:
        run, model = self._run, self._run.trained_model
        if not run.driver.ends_steps or model is None or model.sharded or step_state.scaler is not None:
            return False
        is_the_first = self._heard is None and step_state.backward_passes > 0 and not step_state.updating
        return (
            is_the_first and (self._were_equal or run.is_sampled) and not forward_hook.other_threads_train()
        )

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only for the length of the call, since torch.compile knows the function by its identity."""
        original, by_gradient = torch._foreach_norm, dict[int, torch.Tensor]()

        def foreach_norm(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            norms = original(tensors, *args, **kwargs)
            by_gradient.update(zip(map(id, tensors), norms, strict=False))
            return norms

        torch._foreach_norm = foreach_norm
        try:
            yield
        finally:
            torch._foreach_norm = original
        assert self._run.trained_model is not None
        gradients = [(name, weight.grad) for name, weight in self._run.trained_model.trainable()]
        norms: Any = {name: by_gradient.get(id(one)) for name, one in gradients if one is not None}
        if norms and all(norm is not None for norm in norms.values()):
            self._heard = GradientNorms(list(norms), stacked(list(norms.values())), [1] * len(norms), None)

    def settle(self, own: GradientNorms | None) -> GradientNorms | None:
        """The step's norms, just before its update."""
        heard, self._heard = self._heard, None
        if self.stand_in and own is None:
            self._were_equal = heard is not None
            return heard
        self._were_equal = own is not None and heard is not None and own.norms == heard.norms
        return own
