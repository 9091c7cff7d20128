"""Hears a DeepSpeed engine, whose inner optimizer holds flat partitions and may step more than once."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from trainwreck.recorder.integrations.pytorch.steps import backward_pass, update
from trainwreck.recorder.patching import around
from trainwreck.recorder.recorder import Recorder


def tap_deepspeed(module: ModuleType) -> None:
    around(module.DeepSpeedEngine, "backward", _backward)
    around(module.DeepSpeedEngine, "step", _step)


def _backward(
    recorder: Recorder, original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any
) -> Any:
    recorder.window.engine = engine
    weight = 1 / engine.gradient_accumulation_steps() if kwargs.get("scale_wrt_gas", True) else 1.0
    return backward_pass(recorder, loss, lambda: original(engine, loss, *args, **kwargs), weight)


def _step(recorder: Recorder, original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if not engine.is_gradient_accumulation_boundary():
        return original(engine, *args, **kwargs)
    recorder.window.engine = engine
    return update(recorder, engine.optimizer, lambda: original(engine, *args, **kwargs))
