"""DeepSpeed, whose engine keeps the gradients in flat partitions, and whose inner optimizer may step more than once."""

from typing import Any, ClassVar

import torch

from trainwreck.recorder.integrations.pytorch.steps import backward_pass, update
from trainwreck.recorder.process.libraries import Library
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.tensors.transfer import fetch


class DeepSpeed(Library):
    wrappers: ClassVar = {"DeepSpeedEngine": "module"}
    rank_wrappers = ("DeepSpeedEngine",)

    def whole_size(self, weight: torch.Tensor) -> int | None:
        return getattr(weight, "ds_numel", None)


class _Engine:
    name = "DeepSpeed"

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def figures(self) -> dict[str, Any]:
        engine, norm = self._engine, self._engine.get_global_grad_norm()
        norm = None if norm is None else float(fetch(norm))
        figures: dict[str, Any] = {"grad_norm": None if norm is None or norm < 0 else norm}
        if engine.fp16_enabled():
            figures["loss_scale"] = float(engine.optimizer.loss_scale)
            figures["skipped"] = bool(engine.optimizer.overflow)
        return figures


def backward(recorder: Recorder, call: Arguments) -> Listening:
    engine = call.args[0]
    recorder.loop.step_state.engine = _Engine(engine)
    weight = 1 / engine.gradient_accumulation_steps() if call.kwargs.get("scale_wrt_gas", True) else 1.0
    # Its decorator hides the signature.
    return backward_pass(recorder, call.args[1] if len(call.args) > 1 else call.kwargs["loss"], weight)


def step(recorder: Recorder, call: Arguments) -> Listening:
    engine = call.args[0]
    if engine.is_gradient_accumulation_boundary():
        recorder.loop.step_state.engine = _Engine(engine)
        yield from update(recorder, engine.optimizer)
