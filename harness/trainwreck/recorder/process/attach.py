"""Turns the recorder on and off for this process. Only the standard library is imported until torch is."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from types import ModuleType
from typing import Any

from trainwreck.recorder.integrations.inventory import CHANGES, LIBRARIES, MEASURING, PATCHES, Patch, resolve
from trainwreck.recorder.process import active, libraries
from trainwreck.recorder.process.active import warn
from trainwreck.recorder.process.imports import expect, when_imported
from trainwreck.recorder.process.options import Options
from trainwreck.recorder.process.signals import report_signals

# A forked process frees nothing of its parent's: freeing pinned memory calls CUDA, which aborts a fork.
_inherited: list[object] = []


def attach(options: Options) -> None:
    """Record all training in this process, from now or from when the script imports torch."""

    def start(_: ModuleType) -> None:
        try:
            from trainwreck.recorder.process.recorder import Recorder

            install_hooks()
            activate(Recorder(options))
        except Exception as error:
            warn(f"this process is not recorded: {error!r}")

    report_signals()
    # Any of these may be what first imports torch, and so be half done when the recorder starts.
    expect([*LIBRARIES, *(patch.module for patch in chain(PATCHES, MEASURING, *CHANGES.values()))])
    if options.experiment:
        resolve("trainwreck.why.patches.experiment:begin")(options.experiment)
        # Its patches come first, and so lie inside the recorder's, which then see the run as it is changed.
        patches = [*CHANGES.get(options.experiment.change or "", ()), *MEASURING]
        when_imported(
            "torch", lambda _: _hook({"torch": "trainwreck.why.patches.conditions:Measuring"}, patches)
        )
    when_imported("torch", start)


def activate(recorder: Any) -> None:
    from trainwreck.recorder.process import forward_hook

    active.recorder = recorder
    forward_hook.listen(recorder is not None)


def finish(error: BaseException | None = None) -> None:
    if active.recorder is not None:
        active.recorder.close(error)
        activate(None)


@functools.cache
def install_hooks() -> None:
    _hook(LIBRARIES, PATCHES)
    atexit.register(lambda: finish(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)))
    os.register_at_fork(after_in_child=_start_afresh)


def _hook(kinds: dict[str, str], patches: Iterable[Patch]) -> None:
    for package, library in kinds.items():
        when_imported(package, functools.partial(_load, library))
    for patch in patches:
        when_imported(patch.module, functools.partial(_apply, patch))


def _load(name: str, package: ModuleType) -> None:
    with _or_unhooked(package.__name__, package):
        kind = resolve(name)
        if kind not in map(type, libraries.loaded):
            libraries.loaded.append(kind())


def _apply(patch: Patch, module: ModuleType) -> None:
    with _or_unhooked(patch.part, module):
        from trainwreck.recorder.process import patching

        patching.apply(module, patch)


@contextlib.contextmanager
def _or_unhooked(part: str, module: ModuleType) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if part not in active.unhooked:
            why = f"this version of {module.__name__} is not understood ({type(error).__name__})"
            active.unhooked[part] = why  # the message stays out of the recording
            warn(f"{why}: {error!s:.200}")


def _start_afresh() -> None:
    """A forked rank gets its own file. A fork that never trains writes none."""
    if active.recorder is not None:
        _inherited.append(active.recorder)
        activate(type(active.recorder)(active.recorder.options))
