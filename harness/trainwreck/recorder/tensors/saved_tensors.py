"""Reads what an autograd node has saved for its backward pass, where reading it cannot be noticed.

A tensor that was saved through hooks is never read. Unpacking it would recompute an activation checkpoint, or
use up an offloaded activation that the real backward pass still needs.
"""

import functools
import math
import threading
from collections import deque
from typing import Any

import torch

RAW = "_raw_saved_"
# From torch 2.8 a saved tensor tells whether it has hooks. Before, the order in which nodes were made tells.
TELLS_ITS_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
_MAX_CHANGES = 8192


class _Hooks(threading.local):
    """Each thread numbers its own nodes."""

    def __init__(self) -> None:
        self.depth: float = math.inf  # hooks that came before the recorder were not heard
        self.changes: deque[tuple[int, bool]] = deque(maxlen=_MAX_CHANGES)  # from which node on there are any

    def set_depth(self, depth: float) -> None:
        self.depth = depth
        self.changes.append((torch.autograd._get_sequence_nr(), depth > 0))

    def were_active_for(self, node: torch.autograd.graph.Node) -> bool:
        number = node._sequence_nr()
        return next((active for first, active in reversed(self.changes) if first <= number), True)


_hooks = _Hooks()


def hooks_entered() -> None:
    _hooks.set_depth(_hooks.depth + 1)


def hooks_left() -> None:
    _hooks.set_depth(max(_hooks.depth - 1, 0))


def note_a_forward_pass() -> None:
    if _hooks.depth == math.inf and not hooks_are_active():
        _hooks.set_depth(0)


def hooks_are_active() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def read(node: torch.autograd.graph.Node, name: str) -> torch.Tensor | None:
    """The tensor, or None where it has hooks or was not saved."""
    raw = getattr(node, RAW + name)
    return None if isinstance(raw, tuple) or _is_hooked(node, raw) else getattr(node, f"_saved_{name}")


def peek_at_all(node: torch.autograd.graph.Node) -> list[torch.Tensor | None]:
    """What a node keeps in memory, also where it is a custom function or a compiled graph. For their sizes."""
    names = names_saved_by(node.__class__)
    if not TELLS_ITS_HOOKS:
        return [read(node, name) for name in names]
    raws = [getattr(node, RAW + name) for name in names]
    saved = (one for raw in raws for one in (raw if isinstance(raw, tuple) else [raw]))
    return [one.data for one in saved if one.unpack_hook is None]


def has_hooks(node: torch.autograd.graph.Node) -> bool:
    return any(_is_hooked(node, getattr(node, RAW + name)) for name in names_saved_by(node.__class__))


@functools.lru_cache(maxsize=1024)
def names_saved_by(kind: Any) -> list[str]:
    return [name.removeprefix(RAW) for name in dir(kind) if name.startswith(RAW)]


def _is_hooked(node: torch.autograd.graph.Node, raw: Any) -> bool:
    return getattr(raw, "unpack_hook", None) is not None if TELLS_ITS_HOOKS else _hooks.were_active_for(node)
