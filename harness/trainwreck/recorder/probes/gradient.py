"""Computes a step's gradient a second time, to compare with the one that the optimizer is given."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.batches.tensors import named_tensors
from trainwreck.recorder.calls import Call
from trainwreck.recorder.measures import SKETCHED_VALUES, sketch, spread_out
from trainwreck.recorder.probes.replay import pieces, run_again, sandbox
from trainwreck.recorder.subject import Subject, unwrap
from trainwreck.run.events.probes import GradientSample
from trainwreck.run.format import pack

# Step 2 is the first at which LoRA's A has a gradient, and at which one that was never zeroed shows.
FIRST_STEPS = (2, 8)
INTERVAL = 256
MAX_TENSOR_ELEMENTS = 2**26
MAX_COTANGENT_BYTES = 2**28
SAME_DIRECTION = 1 - 1e-9  # a squared cosine
SAME_OUTPUT = 1e-3  # relative


class Schedule:
    """Ranks must probe the same steps, so the plan depends on the step and on the gradient that they share."""

    def __init__(self) -> None:
        self.repeated_at: int | None = None  # the step that asked for the coming probe
        self._last_gradient: Any = None
        self._asked_at = 0
        self._pause = 4

    def due(self, nth_step: int) -> bool:
        return nth_step in FIRST_STEPS or nth_step % INTERVAL == 0 or nth_step == self._asked_at

    def observe(self, nth_step: int, step: int, subject: Subject) -> None:
        """A new batch never gives the same gradient as the last one, so that asks for a probe."""
        gradient = getattr(subject.middle_weight(), "grad", None)
        if gradient is None or gradient.is_sparse or subject.sharded:
            return
        values, last = sketch([gradient])[0], self._last_gradient
        self._last_gradient, self.repeated_at = values, None
        if (
            last is None
            or nth_step < self._asked_at + self._pause
            or not 0 < (square := values @ values) < math.inf
        ):
            return
        if (values @ last) ** 2 > SAME_DIRECTION * square * (last @ last):
            self.repeated_at, self._asked_at, self._pause = step, nth_step + 1, self._pause * 4


class GradientProbe:
    """Lives for one step. A step that it cannot reproduce faithfully gives a reason and no comparison."""

    def __init__(self, repeated_at: int | None) -> None:
        self._repeated_at = repeated_at
        self.gave_up: str | None = None
        self._chosen: list[tuple[str, Any]] = []
        self._recomputed: Any = 0.0

    def watch_outputs(self, call: Call, outputs: Mapping[str, Any]) -> None:
        for name, tensor in outputs.items():
            if tensor.grad_fn is not None and tensor.nbytes <= MAX_COTANGENT_BYTES:
                call.checksums[name] = _checksum(tensor)
                tensor.register_hook(lambda gradient, name=name: _keep_cotangent(call, name, gradient))

    def before_backward(self, subject: Subject) -> None:
        if not self._chosen:
            self._chosen = spread_out(
                [(n, w) for n, w in subject.trainable() if 0 < w.numel() <= MAX_TENSOR_ELEMENTS]
            )
        if all(weight.grad is None for _, weight in self._chosen):
            self._recomputed = 0.0  # the loop threw away its earlier backward passes

    def recompute(self, calls: list[Call]) -> None:
        if (
            not calls
            or not self._chosen
            or any(call.cotangent is None or call.inputs is None for call in calls)
        ):
            self.gave_up = "the loss is not computed from one output of a call that can be repeated"
        for call in calls:
            if not self.gave_up:
                self._recompute(call)
            call.cotangent = None

    def _recompute(self, call: Call) -> None:
        assert call.inputs is not None and call.loss_output is not None
        module, checksum = call.module(), 0.0
        shares = pieces(module, call.inputs)
        cotangents = call.cotangent.chunk(len(shares)) if len(shares) > 1 else [call.cotangent]
        with sandbox(unwrap(module)[0], {id(weight) for _, weight in self._chosen}) as aliases:
            for inputs, cotangent in zip(shares, cotangents, strict=True):
                output = named_tensors(run_again(module, inputs))[call.loss_output]
                checksum += _checksum(output)
                if output.requires_grad:
                    output.backward(cotangent.to(output.dtype).reshape(output.shape))
            gradients = [getattr(aliases.get(id(weight)), "grad", None) for _, weight in self._chosen]
        self._recomputed = self._recomputed + _sketch_all(gradients)
        if not math.isclose(checksum, call.checksums[call.loss_output], rel_tol=SAME_OUTPUT):
            self.gave_up = "running the batch again did not give the same output"

    def result(self) -> GradientSample:
        """Call this just before the update."""
        if self.gave_up or np.ndim(self._recomputed) == 0:
            return GradientSample(gave_up=self.gave_up or "no backward pass was seen")
        return GradientSample(
            repeated_at=self._repeated_at,
            tensors=[name for name, _ in self._chosen],
            recomputed=pack(self._recomputed.astype("<f4")),
            applied=pack(_sketch_all([weight.grad for _, weight in self._chosen]).astype("<f4")),
        )


def _keep_cotangent(call: Call, name: str, gradient: Any) -> None:
    if name == call.loss_output and gradient is not None:
        call.cotangent = gradient.detach().clone()


def _checksum(tensor: Any) -> float:
    return torch.linalg.vector_norm(
        tensor.detach(), 1, dtype=torch.promote_types(tensor.dtype, torch.float32)
    ).item()


def _sketch_all(gradients: list[Any]) -> Any:
    missing = np.zeros(SKETCHED_VALUES)
    return np.array([missing if grad is None or grad.is_sparse else sketch([grad])[0] for grad in gradients])
