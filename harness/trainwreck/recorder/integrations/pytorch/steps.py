"""Hears backward passes, optimizer steps and the GradScaler."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainwreck.recorder import attach
from trainwreck.recorder.integrations.pytorch.forward import follow_compiled
from trainwreck.recorder.integrations.pytorch.loaders import tap_loaders
from trainwreck.recorder.patching import around
from trainwreck.recorder.recorder import Recorder


def tap_torch(_: ModuleType) -> None:
    around(torch.autograd, "backward", _backward)
    around(torch.amp.GradScaler, "scale", _scale)
    around(torch.amp.GradScaler, "step", _scaler_step)
    around(torch.optim.Optimizer, "__init__", _optimizer_created)
    around(torch.nn.Module, "compile", _compiled_in_place)
    register_optimizer_step_pre_hook(_step_is_called)
    register_optimizer_step_post_hook(_after_step)
    tap_loaders()
    # The hook steps aside inside a compiled model, so this warning about it does not apply.
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")


def _compiled_in_place(
    _: Recorder, original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any
) -> None:
    original(module, *args, **kwargs)
    follow_compiled(module)


def _optimizer_created(recorder: Recorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    recorder.optimizer_created()


@torch._disable_dynamo
def _backward(recorder: Recorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tensors = args[0] if args else kwargs.get("tensors")
    loss = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
    return backward_pass(recorder, loss, lambda: original(*args, **kwargs))


def backward_pass(recorder: Recorder, loss: Any, run: Callable[[], Any], weight: float = 1.0) -> Any:
    """Run a backward pass. One inside another, from checkpointing or an engine or a probe, is not counted."""
    if recorder.busy or not recorder.owns_this_thread():
        return run()
    with recorder.occupied():
        recorder.before_backward(loss, weight)
        result = run()
        recorder.after_backward()
    return result


@torch._disable_dynamo
def _scale(recorder: Recorder, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    if scaler.is_enabled() and not recorder.busy:
        recorder.window.scaler = scaler
    return original(scaler, outputs)


@torch._disable_dynamo
def _scaler_step(
    recorder: Recorder, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """A step that the scaler skips never reaches the optimizer's own hooks."""
    return update(recorder, optimizer, lambda: original(scaler, optimizer, *args, **kwargs))


def update(recorder: Recorder, optimizer: Any, run: Callable[[], Any]) -> Any:
    _before_step(optimizer)
    with recorder.occupied():
        result = run()
    _after_step(optimizer)
    return result


@torch._disable_dynamo
def _step_is_called(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """With a closure, as Lightning and L-BFGS pass, the step's passes are still to come."""
    _before_step(optimizer)
    recorder, closure = attach.current, args[1] if len(args) > 1 else kwargs.get("closure")
    if recorder is None or recorder.busy or recorder.window.updating or not callable(closure):
        return None

    def evaluate() -> Any:
        with recorder.occupied() if recorder.window.updating else nullcontext():  # a line search's trials
            loss = closure()
        _before_step(optimizer)
        return loss

    return (
        ((args[0], evaluate, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": evaluate})
    )


@torch._disable_dynamo
def _before_step(optimizer: Any) -> None:
    recorder = attach.current
    if recorder is not None and not recorder.busy:
        with recorder.occupied():
            recorder.before_update(optimizer)


@torch._disable_dynamo
def _after_step(optimizer: Any, *_: Any) -> None:
    recorder = attach.current
    if recorder is not None and not recorder.busy:
        recorder.after_update(optimizer)
