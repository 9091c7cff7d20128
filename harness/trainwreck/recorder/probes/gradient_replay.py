"""Computes a batch's gradient a second time, on one device, to test the backward pass itself.

The replay comes just before the real forward pass, when the memory that the real passes are about to take is free.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainwreck.recorder.loop.forward_call import ForwardCall, Inputs, default_generators
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.trained_model import is_compiled
from trainwreck.recorder.probes.pieces import device_shares
from trainwreck.recorder.probes.replay import sandbox
from trainwreck.recorder.probes.stock import script_has_hooks
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.tensors.measures import SKETCHED_VALUES, sketch
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run.format import pack
from trainwreck.run.measurements.probes import GradientReplay

PART = "gradient-replay"
WORTH_A_SECOND_LOOK = 0.99  # a cosine


def sample_of(gradient: torch.Tensor | None) -> Fetched | None:
    return None if gradient is None or gradient.is_sparse else sketch([gradient])


def values_of(sample: Fetched | None) -> NDArray[Any]:
    return np.zeros(SKETCHED_VALUES) if sample is None else sample.value[0].astype(np.float64)


def packed(values: Any) -> str:
    return pack(np.array(values, "<f4"))


class Replay:
    """Of one call, whose output `loss` is the loss. `with_noise` adds two more that measure the replay's own."""

    def __init__(
        self,
        run: RunState,
        call: ForwardCall,
        loss: str,
        scale: float,
        weights: list[torch.nn.Parameter],
        with_noise: bool,
    ) -> None:
        assert call.inputs is not None
        self.call, self._run, self._loss, self._scale = call, run, loss, scale
        self._weights = list(map(id, weights))
        self._factor: Fetched | None = None  # by which the script multiplies that output
        if is_compiled(call.module()):
            raise CannotSee(
                "the model is compiled, and eager mode would draw other dropout masks and take more memory"
            )
        if script_has_hooks(call.model):
            raise CannotSee("the script has hooks on the model, and a probe does not run them")
        tries = {"recomputed": call.inputs}
        if with_noise:
            states = [
                torch.Generator(one.device).manual_seed(0x5EED).get_state() for one in default_generators()
            ]
            tries |= {"repeated": call.inputs, "reseeded": replace(call.inputs, random_states=states)}
        self._gradients = {name: self._gradient(inputs) for name, inputs in tries.items()}

    def _gradient(self, inputs: Inputs) -> NDArray[Any]:
        module = self.call.module()
        samples: dict[int, list[Fetched | None]] = {weight: [None] for weight in self._weights}
        with sandbox(self.call.model, self._run, learning=samples) as box:
            for weight, alias in box.learners.items():
                alias.register_hook(lambda gradient, own=samples[weight]: own.append(sample_of(gradient)))
            for share in device_shares(module, inputs):
                loss = box.run(share)[self._loss]
                if loss.requires_grad:
                    box.backward(loss, torch.full_like(loss, self._scale))
        return np.array([sum(map(values_of, samples[weight])) for weight in self._weights]) / self._scale

    def hear(self, outputs: Mapping[str, torch.Tensor]) -> None:
        """Those of the real call."""
        if self._loss in outputs:
            outputs[self._loss].register_hook(lambda factor: self._run.guard(PART, self._keep, factor))

    def _keep(self, factor: torch.Tensor | None) -> None:
        self._factor = None if factor is None else fetch(factor)

    def compare(self, tensors: list[str], original: NDArray[Any]) -> bool:
        """With the real pass. Returns whether they disagree, with no measure of the noise to tell if that counts."""
        if self._factor is None or self.call.loss_output != self._loss:
            return False
        found = {name: gradient * self._factor.value.mean() for name, gradient in self._gradients.items()}
        rows: dict[str, Any] = {name: packed(gradient) for name, gradient in found.items()}
        self._run.note(GradientReplay(tensors=tensors, original=packed(original), **rows))
        lengths = np.linalg.norm(original, axis=1) * np.linalg.norm(found["recomputed"], axis=1)
        cosines = (original * found["recomputed"]).sum(axis=1)[lengths > 0] / lengths[lengths > 0]
        return bool("repeated" not in found and len(cosines) and np.median(cosines) < WORTH_A_SECOND_LOOK)
