"""What the probes share. Each runs a call again with one thing changed, and measures how far the output moves."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from trainwreck.recorder.loop.forward_call import ForwardCall, Inputs, not_repeatable
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.loop.trained_model import TrainedModel
from trainwreck.recorder.probes.memory import NoRoom
from trainwreck.recorder.probes.replay import ProbesAreOff, Sandbox, sandbox
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.tensors.transfer import Fetched, fetch

Attempt = TypeVar("Attempt")
T = TypeVar("T")
_ROWS, _COLUMNS = 64, 128
_MIN_CENTRED = 8  # columns


class Probe(Observer):
    def look(self, trained_model: TrainedModel, calls: list[ForwardCall]) -> None:
        """Just before the update. `calls` are those of the trained model on the step's last batch."""
        raise NotImplementedError

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        trained_model = self.run.trained_model
        if trained_model is not None and micro is step_state.micro_batches[-1]:
            calls = [call for call in micro.calls if call.fed and call.model in trained_model.modules]
            self.look(trained_model, calls)


def inputs_of(run: RunState, call: ForwardCall | None, why_not: str) -> Inputs:
    if not run.options.may_probe:
        raise ProbesAreOff
    if not (call and call.inputs and call.fed and run.trained_model) or call.module() is None:
        raise not_repeatable(call, why_not)
    return call.inputs


def probe(
    run: RunState,
    call: ForwardCall,
    measure: Callable[[Sandbox, Attempt], T],
    attempts: Sequence[Attempt],
    *unfit: type[Exception],
) -> T:
    """Measures the first attempt that there is room for, and that raises none of `unfit`."""
    assert run.trained_model is not None and call.fed is not None
    budget = run.memory.budget(run.trained_model, call.fed.size, False)
    for attempt in attempts[:-1]:
        with suppress(NoRoom, *unfit), sandbox(call.model, run, budget) as box:
            return measure(box, attempt)
    with sandbox(call.model, run, budget) as box:
        return measure(box, attempts[-1])


def has_exact_weights(model: torch.nn.Module) -> bool:
    return all(weight.dtype in (torch.float32, torch.float64) for weight in model.parameters())


def excerpt(tensor: torch.Tensor) -> Fetched:
    """Some columns of some rows, spread over the whole."""
    flat = tensor[..., :: tensor.shape[-1] // _COLUMNS | 1].contiguous()
    flat = flat.view(-1, flat.shape[-1])
    return fetch(flat[:: len(flat) // _ROWS | 1])


def distance(measured: NDArray[Any], exact: NDArray[Any]) -> float:
    """As a share of the size of `exact`. Wide rows count without their mean, which a softmax ignores."""
    if measured.shape != exact.shape:
        return math.nan
    both = np.array([measured, exact], np.float64)
    both = np.where(np.isinf(both) | (np.abs(both[1]) > 1e9), 0, both)  # a mask
    if both.shape[-1] >= _MIN_CENTRED:
        both -= both.mean(-1, keepdims=True)
    return float(np.linalg.norm(both[0] - both[1]) / (np.linalg.norm(both[1]) or math.inf))
