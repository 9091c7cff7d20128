"""Compares the target of a diffusion loss with what its noise scheduler was given."""

import numpy as np
import torch

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.process.libraries import Library
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.recorder.tensors.graph import is_an_output, nearest
from trainwreck.recorder.tensors.transfer import Fetched, fetch_some
from trainwreck.run.measurements.targets import DiffusionTarget

VALUES = 64
HALF_PRECISION = 0.01


_declared = [""]  # the latest scheduler's `prediction_type`
_candidates: dict[str, Fetched] = {}  # by the `prediction_type` that each would suit


def noised(recorder: Recorder, call: Arguments) -> None:
    if _is_before_the_first_step(recorder) and (declared := call.args[0].config.get("prediction_type")):
        _declared[0] = declared
        _candidates["sample"] = fetch_some(call["original_samples"], VALUES)
        _candidates["epsilon"] = fetch_some(call["noise"], VALUES)


def velocity(recorder: Recorder, call: Arguments) -> Listening:
    if _is_before_the_first_step(recorder):
        _candidates["v_prediction"] = fetch_some((yield), VALUES)


def _is_before_the_first_step(recorder: Recorder) -> bool:
    run = recorder.runs.last_trained()
    return recorder.is_free() and torch.is_grad_enabled() and (run is None or run.ended)


class TargetObserver(Observer):
    """Writes `DiffusionTarget` at the first step, where the loss's target is one of the scheduler's tensors."""

    part = "diffusion-target"

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        self.sleep_until()
        for node in nearest(loss, "MseLoss", "SmoothL1Loss", "HuberLoss") if _candidates else ():
            # A script may turn the output into another quantity first, and compare that.
            if _is_the_models_output(node) and (target := saved_tensors.read(node, "target")) is not None:
                self._compare(fetch_some(target, VALUES))
        _candidates.clear()

    def _compare(self, target: Fetched) -> None:
        for kind, one in _candidates.items():
            if one.shape == target.value.shape and np.allclose(one.value, target.value, HALF_PRECISION):
                self.run.note(DiffusionTarget(declared=_declared[0], trained=kind))


def _is_the_models_output(criterion: torch.autograd.graph.Node) -> bool:
    node, number = criterion.next_functions[0]
    while node is not None and not is_an_output(node, number) and node.name().startswith("ToCopy"):
        node, number = node.next_functions[0]
    return node is not None and is_an_output(node, number)


class Diffusers(Library):
    observers = (TargetObserver,)
