"""Hears each outermost call of a module.

One global hook waits for a call, steps aside until that call returns, and comes back. So inner modules run
at full speed, torch.compile never meets a hook inside the model, and between calls the model carries nothing
of ours that a copy, a pickle or an export could pick up.
"""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from trainwreck.recorder import attach

_CALLER_DEPTH = 6  # how far above the hook `Module._call_impl` can be
_hook: Any = None
_switching = threading.RLock()


def listen(on: bool) -> None:
    global _hook
    with _switching:
        if on and _hook is None:
            _hook = register_module_forward_pre_hook(_before_any_module)
        elif not on and _hook is not None:
            _hook.remove()
            _hook = None


@contextmanager
def paused() -> Iterator[None]:
    was_on = _hook is not None
    listen(False)
    try:
        yield
    finally:
        listen(was_on and attach.current is not None)


def _before_any_module(module: Any, args: tuple[Any, ...]) -> None:
    if not torch.compiler.is_compiling() and (module._modules or module._parameters):
        _enter(module, args)


@torch._disable_dynamo
def _enter(module: Any, args: tuple[Any, ...]) -> None:
    recorder = attach.current
    if recorder is None or not _may_follow(recorder, module):
        return
    call = _open(recorder, module, args, _keyword_arguments())

    def leave(_module: Any, _args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            _leave(handle, recorder, call, output)

    handle = module.register_forward_hook(leave, always_call=True)


def _may_follow(recorder: Any, module: Any) -> bool:
    scripted = torch.jit.is_tracing() or isinstance(module, torch.jit.ScriptModule)
    return not scripted and recorder.owns_this_thread()


def _open(recorder: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    listen(False)
    return recorder.before_forward(module, args, kwargs) if torch.is_grad_enabled() else None


@torch._disable_dynamo
def _leave(handle: Any, recorder: Any, call: Any, output: Any) -> None:
    # Ours is the last hook, so torch has finished with the dict even where it iterates over it directly.
    handle.remove()
    _close(recorder, call, output)


def _close(recorder: Any, call: Any, output: Any) -> None:
    if call is not None and output is not None:
        recorder.after_forward(call, output)
    listen(attach.current is not None)


def follow_compiled(module: Any) -> None:
    """`module.compile()` compiles the call of the hooks too. torch leaves that callable out of any copy."""
    compiled = module._compiled_call_impl
    if compiled is None or hasattr(compiled, "trainwreck_follows"):
        return

    @functools.wraps(compiled)
    def call_compiled(*args: Any, **kwargs: Any) -> Any:
        recorder = attach.current
        if torch.compiler.is_compiling() or _hook is None or not _may_follow(recorder, module):
            return compiled(*args, **kwargs)
        call, output = _open(recorder, module, args, kwargs), None
        try:
            return (output := compiled(*args, **kwargs))
        finally:
            _close(recorder, call, output)

    vars(call_compiled)["trainwreck_follows"] = True
    module._compiled_call_impl = call_compiled


def _keyword_arguments() -> dict[str, Any]:
    """A global pre-hook is given no keyword arguments, and a batch that runs out of memory has no 'after'."""
    frame: Any = sys._getframe(1)
    for _ in range(_CALLER_DEPTH):
        if "forward_call" in frame.f_code.co_freevars + frame.f_code.co_varnames:
            return frame.f_locals.get("kwargs", {})
        frame = frame.f_back or frame
    return {}
