"""Hears the training libraries warn, before any filter or log level can silence them."""

import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from trainwreck.recorder.loop.runs import Runs
from trainwreck.recorder.process import active, patching
from trainwreck.recorder.process.own_words import own_words
from trainwreck.run.measurements.context import LibraryWarning

MAX_CHARACTERS = 400
_LIBRARIES = {
    *("accelerate", "datasets", "diffusers", "lightning", "peft", "pytorch_lightning"),
    *("sentence_transformers", "torch", "transformers", "trl"),
}
_CALLERS = 8  # a message may be passed down through a library's helpers


def hear_warnings(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def warn(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and category not in (DeprecationWarning, FutureWarning):
            _hear(sys._getframe(1).f_globals.get("__name__"), message, ())
        # One more, for this frame. With prefixes to skip, Python begins at the caller's caller.
        level = max(stacklevel, 2 if kwargs.get("skip_file_prefixes") else 1) + 1
        level += 0 if torch.compiler.is_compiling() else _wrappers_among(level - 1, sys._getframe(1))
        original(message, category, level, *args, **kwargs)

    warn.__module__ = owner.__name__  # where pickle will look for it
    # TorchScript knows `warnings.warn` by its identity, and would otherwise try to compile ours.
    torch.jit._builtins._register_builtin(warn, "aten::warn")
    setattr(owner, name, warn)


def _wrappers_among(count: int, frame: FrameType | None) -> int:
    """Of the recorder, among so many of the caller's frames. A warning must name the same line as without them."""
    wrappers = 0
    while frame is not None and count:
        is_ours = frame.f_code.co_filename == patching.__file__
        wrappers, count, frame = wrappers + is_ours, count - (not is_ours), frame.f_back
    return wrappers


def hear_loggers(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def warning(logger: Any, msg: Any, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            _hear(logger.name, msg, args)
        original(logger, msg, *args, **kwargs | {"stacklevel": kwargs.get("stacklevel", 1) + 1})

    setattr(owner, name, warning)


def _hear(module: object, message: Any, values: tuple[Any, ...]) -> None:
    recorder, library = active.recorder, str(module).partition(".")[0]
    in_a_probe = any(hasattr(mode, "is_a_probe") for mode in _get_current_dispatch_mode_stack())
    if recorder is not None and recorder.options.text and library in _LIBRARIES and not in_a_probe:
        recorder.guard("warnings", _keep, recorder.runs, library, message, values, sys._getframe(2))


def _keep(runs: Runs, library: str, message: object, values: tuple[Any, ...], caller: FrameType) -> None:
    try:
        text = str(message) % values if values else str(message)
    except (TypeError, ValueError):  # transformers passes a warning's category as a value
        text = str(message)
    if text := own_words(text[: 2 * MAX_CHARACTERS], tuple(_files_of_libraries(caller))):
        runs.note_a_warning(LibraryWarning(library=library, message=text[:MAX_CHARACTERS], own_words=True))


def _files_of_libraries(frame: FrameType | None) -> Iterator[str]:
    for _ in range(_CALLERS):
        if frame is None:
            return
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # A script's own datasets.py has no version.
        if package in _LIBRARIES and hasattr(sys.modules.get(package), "__version__"):
            yield frame.f_code.co_filename
        frame = frame.f_back
