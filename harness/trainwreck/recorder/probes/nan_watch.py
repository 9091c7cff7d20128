"""Decides when a NaN is worth tracing, and says what it can where the batch cannot be run again."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.loop.trained_model import TrainedModel, local
from trainwreck.recorder.probes.nan_graph import extremes_of_the_targets, last_sound_module
from trainwreck.recorder.probes.nan_trace import Search, first_bad_input, first_bad_weight, is_finite
from trainwreck.recorder.tensors.transfer import Fetched
from trainwreck.run.records.gradients import NanOrigin

MAX_TRACES = 3
MAX_OUTPUT_VALUES = 2**20  # of an output whose extremes are taken at every step
STEPS_OF_TARGETS = 8  # a loss that is finite, or still on a GPU, gives no reason to look later
# A GradScaler halves its scale on each overflow. Overflow at a scale this low is not the scale's doing.
HOPELESS_SCALE = 1.0


class NanWatch:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._traces = 0
        self._already_bad = False
        self._last_sound: str | None = None
        self._targets: list[Fetched] = []
        self._extremes = weakref.WeakKeyDictionary[ForwardCall, tuple[str, tuple[torch.Tensor, ...]]]()

    def after_forward(self, call: ForwardCall, outputs: Mapping[str, torch.Tensor]) -> None:
        """Without a probe, only this tells a NaN of the model from one of the loss. It is read if there is one."""
        name, output = next(iter(outputs.items()))
        if self._run.options.probes or "loss" in outputs or type(output) is not torch.Tensor:
            return
        is_dense = output.layout == torch.strided and not output.is_nested
        if is_dense and output.is_floating_point() and 1 < output.numel() <= MAX_OUTPUT_VALUES:
            self._extremes[call] = name, torch.aminmax(output.detach())

    def _had_finite_outputs(self, micro: MicroBatch) -> bool:
        def was_finite(call: ForwardCall) -> bool:
            name, extremes = self._extremes.get(call, ("", ()))
            return name == call.loss_output and is_finite(list(extremes))

        return bool(micro.calls) and all(map(was_finite, micro.calls))

    def before_backward(self, micro: MicroBatch, loss: torch.Tensor, trained_model: TrainedModel) -> None:
        """The graph is gone after this. A loss that is on a GPU is not waited for."""
        is_bad = _is_known_to_be_bad(micro) and self._wants_a_trace()
        if is_bad:
            self._last_sound = last_sound_module(loss, trained_model)
        if not micro.index:
            self._targets = []
        if (is_bad or self._run.nth_step <= STEPS_OF_TARGETS) and getattr(loss, "grad_fn", None) is not None:
            self._targets += extremes_of_the_targets(loss)

    def _wants_a_trace(self) -> bool:
        return not self._already_bad and self._traces < MAX_TRACES

    def is_known_to_be_bad(self, step_state: StepState) -> bool:
        bad_gradient = step_state.norms and step_state.norms.arrived and _has_bad_gradient(step_state)
        is_bad = bad_gradient or any(map(_is_known_to_be_bad, step_state.micro_batches))
        return is_bad and self._wants_a_trace()

    def look(self, step_state: StepState) -> NanOrigin | None:
        """Before the update, while all that the script's modules depend on is as it was."""
        bad = _bad_passes(step_state)
        if not self._wants_a_trace() or not (bad or _has_bad_gradient(step_state)):
            return None
        self._already_bad = True
        self._traces += 1
        suspects = bad[:1] or step_state.micro_batches
        spoiled = step_state.norms.non_finite() if step_state.norms and not bad else None
        guard, search = self._run.guard, Search(self._run, spoiled, step_state.scale)
        for micro in suspects:
            if origin := first_bad_input(micro) or guard("nan-trace", search.origin_in, micro):
                return replace(origin, micro_batch=micro.index)
        replayed = search.saw_everything and "nan-trace" not in guard.blind_spots
        is_sound = replayed or all(map(self._had_finite_outputs, suspects))  # the model itself
        if spoiled is not None:
            # Backward runs from the last layer to the first, and spoils all that it reaches after the fault.
            origin = NanOrigin(stage="backward", tensor=spoiled[-1])
        elif is_sound and _has_a_loss_of_the_scripts(bad[0]):
            origin = NanOrigin(stage="loss", micro_batch=bad[0].index)
        else:
            origin = NanOrigin(stage="forward", micro_batch=bad[0].index, after=self._last_sound or None)
        in_targets = is_sound and any(not np.isfinite(extremes.value).all() for extremes in self._targets)
        return replace(origin, replayed=replayed, in_targets=in_targets)

    def after_update(
        self, step_state: StepState, trained_model: TrainedModel, checksum: float | None
    ) -> NanOrigin | None:
        """For where finite gradients went in, and a weight came out non-finite."""
        self._already_bad = bool(_bad_passes(step_state)) or _has_bad_gradient(step_state)
        if checksum is None or math.isfinite(checksum) or self._already_bad:
            return None
        self._already_bad = True
        origin = first_bad_weight([(name, local(weight)) for name, weight in trained_model.trainable()])
        return origin and replace(origin, seen_at_once=True)


def _is_known_to_be_bad(micro: MicroBatch) -> bool:
    loss = micro.scaled_loss
    return loss is not None and loss.arrived and not math.isfinite(float(loss))


def _bad_passes(step_state: StepState) -> list[MicroBatch]:
    """A batch with nothing to supervise is 0/0, which needs no search."""
    return [one for one in step_state.micro_batches if not math.isfinite(one.loss) and not one.unsupervised]


def _has_bad_gradient(step_state: StepState) -> bool:
    if step_state.scaler is not None and step_state.scale > HOPELESS_SCALE:
        return False
    return step_state.norms is not None and not math.isfinite(step_state.norms.total)


def _has_a_loss_of_the_scripts(micro: MicroBatch) -> bool:
    """One that it computed itself, from samples whose own losses are sound."""
    are_sound = micro.samples is None or bool(np.isfinite(micro.samples.figures["loss"]).all())
    return are_sound and not any(call.loss_output == "loss" for call in micro.calls)
