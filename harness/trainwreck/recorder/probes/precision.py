"""Runs a piece of a batch in the run's half precision and in float32, and finds the module where they part."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from trainwreck.recorder.loop.forward_call import ForwardCall, Inputs
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import TrainedModel, plain_name
from trainwreck.recorder.probes import pieces
from trainwreck.recorder.probes.base import Probe, distance, excerpt, inputs_of, probe
from trainwreck.recorder.probes.float32 import InFloat32
from trainwreck.recorder.probes.operations import HALF
from trainwreck.recorder.probes.replay import ModelRaised, Sandbox
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.records.cadence import WIDEST_GAP
from trainwreck.recorder.tensors.graph import nodes_below
from trainwreck.recorder.tensors.transfer import Fetched
from trainwreck.run.measurements.agreement import PrecisionProbe

LENGTHS = (2048, 256, 32)  # tokens: the longest that there is room for
SECOND_LOOK = 128
WORTH_TRACING = 0.1
_NODES = 200


class PrecisionObserver(Probe):
    """Writes `PrecisionProbe` at the first step of a run in half precision, and then ever more sparsely."""

    part = "precision"
    _dtype: torch.dtype | None = None

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        """The graph tells, wherever autocast was entered and whatever the weights are stored in."""
        if not self._dtype and step_state.backward_passes == 1 and getattr(loss, "grad_fn", None) is not None:
            made = (one.dtype for node in nodes_below(loss, _NODES) for one in node._input_metadata)
            self._dtype = next((dtype for dtype in made if dtype in HALF), None)

    def look(self, trained_model: TrainedModel, calls: list[ForwardCall]) -> None:
        run, call = self.run, next(iter(calls), None)
        weights = [weight for module in trained_model.modules for weight in module.parameters()]
        dtype = self._dtype or next((weight.dtype for weight in weights if weight.dtype in HALF), None)
        if dtype is None:
            self.sleep_until()
            return
        piece = inputs_of(
            run, call, "the model is given something other than tensors, so it cannot be run again"
        )
        if not all(weight.is_floating_point() and type(weight) is torch.nn.Parameter for weight in weights):
            raise CannotSee("the weights are quantized or sharded, so the model cannot be run in float32")
        run.note(probe(run, calls[0], functools.partial(_compare, dtype), _smaller_and_smaller(piece)))
        self.sleep_until(max(SECOND_LOOK, min(4 * run.nth_step, run.nth_step + WIDEST_GAP)))


def _smaller_and_smaller(inputs: Inputs) -> list[Inputs]:
    piece = pieces.rows(inputs, [0]) if pieces.row_count(inputs) else inputs
    if not pieces.can_shorten(piece):
        return [piece]
    lengths = dict.fromkeys(min(length, pieces.ids_of(piece).shape[1]) for length in LENGTHS)
    return [pieces.prefix(piece, length) for length in lengths]


def _compare(dtype: torch.dtype, box: Sandbox, inputs: Inputs) -> PrecisionProbe | None:
    def errors(read: Callable[[Sandbox, Inputs], dict[str, Fetched]]) -> dict[str, float]:
        live = read(box, inputs)
        try:
            with InFloat32(dtype):
                exact = read(box, inputs)
        except ModelRaised:
            raise CannotSee("the model has a kernel that cannot be run in float32") from None
        return {name: distance(live[name].value, exact[name].value) for name in live if name in exact}

    box.eval()
    output, error = next(iter(errors(_main_output).items()), (None, 0.0))
    if output is None:
        raise CannotSee("the model returns only its loss")
    if not math.isfinite(error):  # which the trace of a NaN explains
        return None
    inner = errors(_outputs_of_the_modules) if error > WORTH_TRACING else {}
    first = next((name for name, own in inner.items() if own > error / 3), None)
    return PrecisionProbe(
        dtype=str(dtype).removeprefix("torch."),
        output=output,
        error=error,
        module=None if first is None else plain_name(first),
        module_class=None if first is None else type(box.model.get_submodule(first)).__name__,
    )


def _main_output(box: Sandbox, inputs: Inputs) -> dict[str, Fetched]:
    usable = {name: tensor for name, tensor in box.run(inputs).items() if _is_measurable(tensor)}
    return {name: excerpt(usable[name]) for name in (["logits"] if "logits" in usable else list(usable)[:1])}


def _outputs_of_the_modules(box: Sandbox, inputs: Inputs) -> dict[str, Fetched]:
    found: dict[str, Fetched] = {}

    def keep(name: str, _module: torch.nn.Module, _args: object, output: object) -> None:
        if (tensor := next(filter(_is_measurable, tree_leaves(output)), None)) is not None:
            found.setdefault(name, excerpt(tensor))

    with box.hooking(None, keep):
        box.run(inputs)
    return found


def _is_measurable(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and not value.is_nested and value.layout == torch.strided
    return is_dense and value.is_floating_point() and value.numel() > 1
