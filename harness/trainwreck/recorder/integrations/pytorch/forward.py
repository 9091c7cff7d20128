"""Hears each outermost call of a module. Between calls, the model carries nothing of ours."""

import functools
import sys
import threading
import warnings
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.process import active, forward_hook
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder

_CALLER_DEPTH = 8  # how far above the hook `Module._call_impl` can be


def install(*_: Any) -> None:
    forward_hook.set_hook(_before_any_module)
    # The hook steps aside inside a compiled model, so this warning about it does not apply.
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")


def _before_any_module(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    may_be_a_model = not torch.compiler.is_compiling() and (module._modules or module._parameters)
    if may_be_a_model and not forward_hook.is_aside():
        _enter(module, args)


@torch._disable_dynamo
def _enter(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    recorder = active.recorder
    if recorder is None or not _may_follow(module):
        return
    given, thread = (*args, recorder.guard("steps", _keyword_arguments) or {}), threading.get_ident()
    call = _open(recorder, module, given)

    def leave(_module: torch.nn.Module, _args: object, output: object) -> None:
        if not torch.compiler.is_compiling():
            _leave(thread, handle, recorder, call, given, output)

    handle = torch.nn.Module.register_forward_hook(module, leave, always_call=True)


def _may_follow(module: torch.nn.Module) -> bool:
    if torch._C._get_tracing_state() or isinstance(module, torch.jit.ScriptModule):
        return False
    return forward_hook.follows_this_thread() and not forward_hook.in_backward_pass()


def _open(recorder: Recorder, module: torch.nn.Module, given: tuple[Any, ...]) -> ForwardCall | None:
    forward_hook.step_aside()
    loop = recorder.loop
    if loop.busy or forward_hook.is_capturing():
        return None
    loop.busy = True
    try:
        return recorder.guard("steps", loop.before_forward, module, given[:-1], given[-1])
    except BaseException:  # `check` has stopped the run, or the user has
        forward_hook.come_back()
        raise
    finally:
        loop.busy = False


@torch._disable_dynamo
def _leave(
    thread: int,
    handle: RemovableHandle,
    recorder: Recorder,
    call: ForwardCall | None,
    given: tuple[Any, ...],
    output: object,
) -> None:
    if thread == threading.get_ident():  # threads may share a module, such as a teacher
        # Ours is the last hook, so torch has finished with the dict even where it iterates over it directly.
        handle.remove()
        _close(recorder, call, given, output)


def _close(recorder: Recorder, call: ForwardCall | None, given: tuple[Any, ...], output: object) -> None:
    if call is not None:
        recorder.guard("steps", recorder.loop.after_forward, call, given, output)
    elif (run_recorder := recorder.loop.evaluating) is not None:
        recorder.loop.evaluating = None
        recorder.guard("steps", run_recorder.after_evaluation, output)
    forward_hook.come_back()


def compiled_in_place(_: Recorder, call: Arguments) -> Listening:
    yield
    follow_compiled(call.args[0])


def follow_compiled(module: torch.nn.Module) -> None:
    """`module.compile()` compiles the call of the hooks too. torch leaves that callable out of any copy."""
    compiled = module._compiled_call_impl
    if compiled is None or hasattr(compiled, "trainwreck_follows"):
        return

    @functools.wraps(compiled)
    def call_compiled(*args: Any, **kwargs: Any) -> Any:
        recorder = active.recorder
        is_inside = torch.compiler.is_compiling() or forward_hook.is_aside()
        if is_inside or recorder is None or not _may_follow(module):
            return compiled(*args, **kwargs)
        call, output = _open(recorder, module, (*args, kwargs)), None
        try:
            return (output := compiled(*args, **kwargs))
        finally:
            _close(recorder, call, (*args, kwargs), output)

    vars(call_compiled)["trainwreck_follows"] = True
    module._compiled_call_impl = call_compiled


def _keyword_arguments() -> dict[str, Any]:
    """A global pre-hook is given no keyword arguments, and a batch that runs out of memory has no 'after'."""
    frame: Any = sys._getframe(1)
    for _ in range(_CALLER_DEPTH):
        code = frame.f_code
        if "forward_call" in code.co_freevars or "forward_call" in code.co_varnames:
            return frame.f_locals["kwargs"]
        frame = frame.f_back
    raise LookupError("torch calls its forward hooks from somewhere new")
