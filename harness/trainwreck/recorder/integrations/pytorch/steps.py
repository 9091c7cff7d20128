"""Hears backward passes, optimizer steps, schedulers and the GradScaler."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainwreck.recorder.loading import origins
from trainwreck.recorder.loop import unfollowed
from trainwreck.recorder.process import active, forward_hook
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.cadence import is_sampled_or_next
from trainwreck.recorder.records.call.order import add_call
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.recorder.tensors.transfer import fetch


def install(*_: Any) -> None:
    register_optimizer_step_pre_hook(_step_is_called)
    register_optimizer_step_post_hook(_step_has_returned)


def follow_saving_hooks(hooks: type[torch.autograd.graph.saved_tensors_hooks], _: str) -> None:
    if saved_tensors.TELLS_ITS_HOOKS:
        return
    hooks.__enter__ = _noting(hooks.__enter__, saved_tensors.hooks_entered)
    hooks.__exit__ = _noting(hooks.__exit__, saved_tensors.hooks_left)


def _noting(original: Callable[..., Any], note: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(original)
    def noting(*args: Any) -> Any:
        if not torch.compiler.is_compiling():
            note()
        return original(*args)

    return noting


def optimizer_created(recorder: Recorder, call: Arguments) -> Listening:
    yield
    if recorder.is_free():
        recorder.loop.optimizer_created(call.args[0])


def passed_over(*_: Any) -> None:
    """For a call of which only the place is wanted."""


def scheduler_created(_: Recorder, call: Arguments) -> Listening:
    yield
    origins.schedulers.add(call.args[0])


def scheduler_stepped(recorder: Recorder, call: Arguments) -> None:
    origins.note_a_step_of(call.args[0])
    if getattr(call.args[0], "last_epoch", 0) >= 0 and _is_sampled(recorder):  # its constructor steps too
        add_call(recorder.loop.step_state, "scheduler.step", recorder.options.text)


def backward(recorder: Recorder, call: Arguments) -> Listening:
    return backward_pass(recorder, _first(call["tensors"]))


def backward_pass(
    recorder: Recorder,
    loss: torch.Tensor,
    weight: float = 1.0,
    inputs: Sequence[torch.Tensor] = (),
) -> Listening:
    """One inside another, from checkpointing or an engine or a probe, is not counted.

    `inputs` are the parameters whose gradients the call returns, and does not leave on them.
    """
    if _is_heard(recorder):
        with recorder.occupied() as loop:
            counts = loop.before_backward(loss, weight)
            gradients = yield
            if counts:
                loop.after_backward(dict(zip(map(id, inputs), gradients, strict=True)) if inputs else None)


def grad(recorder: Recorder, call: Arguments) -> Listening:
    """Counts where it does the work of `backward`. A penalty or a diagnostic keeps the graph for that."""
    loss, inputs = _first(call["outputs"]), call["inputs"]
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else inputs
    if call["retain_graph"] or call["create_graph"] or not isinstance(inputs, list | tuple) or not inputs:
        return  # and never look into an iterator, which the call needs whole
    is_a_loss = isinstance(loss, torch.Tensor) and loss.numel() == 1 and not forward_hook.is_capturing()
    if is_a_loss and all(isinstance(one, torch.nn.Parameter) for one in inputs):
        yield from backward_pass(recorder, loss, inputs=inputs)


def _first(tensors: Any) -> Any:
    return tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors


def _is_heard(recorder: Recorder) -> bool:
    if not recorder.is_free():
        return False
    if forward_hook.is_capturing():
        recorder.loop.cannot_follow(unfollowed.CAPTURED)
        return False
    return True


def scale(recorder: Recorder, call: Arguments) -> Listening:
    yield
    scaler = call.args[0]
    if scaler.is_enabled() and recorder.is_free() and not forward_hook.is_capturing():
        step_state = recorder.loop.step_state
        if step_state.scaler is None:
            step_state.scaler, step_state.loss_scale = scaler, fetch(scaler._scale)  # `get_scale` would wait


def scaler_step(recorder: Recorder, call: Arguments) -> Listening:
    """A step that the scaler skips never reaches the optimizer's own hooks."""
    if recorder.is_free():
        recorder.loop.step_state.scaler_stepped = True
    return update(recorder, call["optimizer"])


def update(recorder: Recorder, optimizer: torch.optim.Optimizer) -> Listening:
    if _is_heard(recorder):
        with recorder.occupied() as loop:
            loop.before_update(optimizer)
            yield
            loop.after_update()


@torch._disable_dynamo
def _step_is_called(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With a closure, as Lightning and L-BFGS pass, the step's last passes are still to come."""
    recorder = active.recorder
    if recorder is None:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or not recorder.is_free() or recorder.loop.step_state.updating:
        recorder.guard("steps", _before_step, recorder, optimizer)
        return None

    @functools.wraps(closure)
    def evaluate(*given: Any, **named: Any) -> Any:
        is_a_trial = recorder.loop.step_state.updating  # of a line search
        with recorder.occupied() if is_a_trial else nullcontext():
            loss = closure(*given, **named)
        torch._disable_dynamo(recorder.guard)("steps", _before_step, recorder, optimizer)
        return loss

    if len(args) > 1:
        return (args[0], evaluate, *args[2:]), kwargs
    return args, kwargs | {"closure": evaluate}


def _before_step(recorder: Recorder, optimizer: torch.optim.Optimizer) -> None:
    if forward_hook.in_backward_pass():
        recorder.runs.stepped_in_backward = True
    elif _is_heard(recorder):
        with recorder.occupied() as loop:
            loop.before_update(optimizer)


@torch._disable_dynamo
def _step_has_returned(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if (recorder := active.recorder) is not None:
        recorder.guard("steps", _after_step, recorder, optimizer)


def _after_step(recorder: Recorder, optimizer: torch.optim.Optimizer) -> None:
    origins.stepped_optimizers.add(optimizer)
    if recorder.is_free() and not forward_hook.is_capturing():
        with recorder.occupied() as loop:
            loop.after_update()


def share_serialization(package: ModuleType, name: str) -> None:
    _share(getattr(torch.serialization, name), package, name)


def share_clip(package: ModuleType, name: str) -> None:
    _share(package.clip_grad.clip_grad_norm_, package, name)


def _share(patched: Callable[..., Any], package: ModuleType, name: str) -> None:
    """Pickle wants one object under both names. A replacement that the script has made already stays."""
    present = getattr(package, name)
    if inspect.unwrap(patched, stop=lambda inner: inner is present) is present:
        setattr(package, name, patched)


def clipped(recorder: Recorder, call: Arguments) -> Listening:
    if _is_sampled(recorder):
        step_state = recorder.loop.step_state
        before = len(step_state.calls)
        norm = yield
        if len(step_state.calls) > before or not isinstance(norm, torch.Tensor):
            return  # accelerate has passed the call on to torch, or leaves the clipping to DeepSpeed
        recorder.guard("places", recorder.runs.note_a_place, "clip")
        limit = {"max_norm": call["max_norm"]} if isinstance(call["max_norm"], int | float) else {}
        add_call(step_state, "clip_grad_norm_", recorder.options.text, norm=fetch(norm), **limit)


def norms_taken(recorder: Recorder, _: Arguments) -> Listening:
    loop = recorder.loop
    if loop.current and loop.current.clipping_norms.are_wanted(loop.step_state) and _is_heard(recorder):
        with loop.current.clipping_norms.listening():
            yield


def zeroed(recorder: Recorder, _: Arguments) -> None:
    if _is_sampled(recorder):
        add_call(recorder.loop.step_state, "zero_grad", recorder.options.text)


def _is_sampled(recorder: Recorder) -> bool:
    run = recorder.loop.current.run if recorder.loop.current else None
    is_due = run is None or run.ended or is_sampled_or_next(run.nth_step, run.next_step)
    return is_due and recorder.is_free() and not forward_hook.is_capturing()
