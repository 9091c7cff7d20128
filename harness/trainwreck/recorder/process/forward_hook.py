"""Switches the one global forward hook on and off.

The hook waits for an outermost call of a module, steps aside until that call returns, and comes back. So inner
modules run at full speed, and torch.compile never meets a hook inside the model. While several threads train it
has to stay, and each thread only ignores it.
"""

import threading
from collections.abc import Callable

import torch
from torch.nn.modules.module import _global_forward_pre_hooks

_KEY = -1  # torch numbers its own from 0. To register anew would make a handle five times in every step
_hook: Callable[..., None] | None = None
_on = False
_aside: dict[int, int] = {}  # by thread: how many times over it has stepped aside
_training: set[threading.Thread] = set()


def set_hook(hook: Callable[..., None]) -> None:
    global _hook
    _hook = hook
    _switch()


def listen(on: bool) -> None:
    global _on
    _on = on
    _aside.clear()
    _training.clear()
    _switch()


def step_aside() -> None:
    thread = threading.get_ident()
    _aside[thread] = _aside.get(thread, 0) + 1
    _switch()


def come_back() -> None:
    thread = threading.get_ident()
    if (depth := _aside.pop(thread, 0)) > 1:
        _aside[thread] = depth - 1
    _switch()


def is_aside() -> bool:
    return threading.get_ident() in _aside


def this_thread_trains() -> None:
    if (thread := threading.current_thread()) not in _training:
        _training.add(thread)
        _switch()  # another thread may have taken the hook away


def other_threads_train() -> bool:
    current = threading.current_thread()
    for thread in [thread for thread in tuple(_training) if thread is not current]:
        if thread.is_alive():
            return True
        _training.discard(thread)
    return False


def follows_this_thread() -> bool:
    """Other threads run DataParallel's replicas, or load data."""
    return threading.current_thread() in _training or not other_threads_train()


def in_backward_pass() -> bool:
    """Also true on the threads to which autograd hands each GPU's share."""
    return torch._C._current_graph_task_id() != -1


def is_capturing() -> bool:
    """Nothing runs while a CUDA graph is captured: a read would fail it, and an operation would become part of it."""
    try:
        # Asking starts the CUDA runtime, after which a forked process could not use the GPU.
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # the device has failed
        return False


def _switch() -> None:
    # It looks again after each change, since another thread may have switched meanwhile.
    while (hook := _wanted_hook()) is not _global_forward_pre_hooks.get(_KEY):
        if hook is None:
            _global_forward_pre_hooks.pop(_KEY, None)
        else:
            _global_forward_pre_hooks[_KEY] = hook


def _wanted_hook() -> Callable[..., None] | None:
    return _hook if _on and (not _aside or (len(_training) > 1 and other_threads_train())) else None
