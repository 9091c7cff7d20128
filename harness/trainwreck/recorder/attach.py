"""Turns the recorder on and off for this process. Only the standard library is imported until torch is."""

import atexit
import functools
import os
import pkgutil
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from trainwreck.recorder.imports import when_imported
from trainwreck.recorder.options import Options
from trainwreck.recorder.signals import report_signals

if TYPE_CHECKING:
    from trainwreck.recorder.recorder import Recorder

# The module that a script imports, and what in this package taps it.
TAPS = [
    ("torch", "integrations.pytorch.steps:tap_torch"),
    ("transformers.trainer", "integrations.transformers.trainer:tap_trainer"),
    ("transformers.tokenization_utils_base", "integrations.transformers.tokenizers:tap_tokenizers"),
    ("trl.trainer.sft_trainer", "integrations.trl.preparation:tap_preparation"),
    ("trl.trainer.dpo_trainer", "integrations.trl.preparation:tap_preparation"),
    ("trl.trainer.reward_trainer", "integrations.trl.preparation:tap_preparation"),
    ("deepspeed.runtime.engine", "integrations.deepspeed:tap_deepspeed"),
    ("torch", "loads:tap_state_dicts"),
    ("torch", "integrations.pytorch.checkpoints:tap_checkpoints"),
    ("transformers.modeling_utils", "loads:tap_pretrained"),
    ("transformers.generation.utils", "integrations.transformers.generation:tap_generation"),
    ("peft.peft_model", "loads:tap_adapters"),
    ("peft.tuners.lora.model", "integrations.peft.merges:tap_merges"),
    ("transformers.modeling_utils", "integrations.transformers.saves:tap_transformers_saves"),
    ("peft.peft_model", "integrations.transformers.saves:tap_peft_saves"),
]

current: "Recorder | None" = None  # taps do nothing while this is None
untapped: dict[str, str] = {}  # library module -> why tapping it failed


def attach(options: Options) -> None:
    """Record all training in this process, from now or from when the script imports torch."""

    def start(_: ModuleType) -> None:
        try:
            from trainwreck.recorder.recorder import Recorder

            install_taps()
            activate(Recorder(options))
        except Exception as error:
            warn(f"this process is not recorded: {error!r}")

    report_signals()
    when_imported("torch", start)


def activate(recorder: "Recorder | None") -> None:
    global current
    from trainwreck.recorder.integrations.pytorch import forward

    current = recorder
    forward.listen(recorder is not None)


def finish(error: BaseException | None = None) -> None:
    if current is not None:
        current.close(error)
        activate(None)


def run_watched(script: Path, argv: list[str], out: Path) -> None:
    """What `trainwreck watch` does to a script, in this process: for a fork that has the libraries loaded."""
    attach(Options(str(out.resolve())))
    sys.argv = [str(script), *argv]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        finish(sys.exception())


def warn(message: str) -> None:
    # Not `warnings.warn`: scripts silence those, or turn them into errors.
    try:
        print(f"trainwreck: warning: {message}", file=sys.stderr, flush=True)
    except (OSError, ValueError):
        return  # stderr is closed, or on the disk that is full


@functools.cache
def install_taps() -> None:
    for module, tap in TAPS:
        when_imported(module, functools.partial(_install, tap))
    atexit.register(lambda: finish(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)))
    os.register_at_fork(after_in_child=_start_afresh)


def _install(tap: str, module: ModuleType) -> None:
    try:
        pkgutil.resolve_name(f"trainwreck.recorder.{tap}")(module)
    except Exception as error:
        untapped[module.__name__] = f"this version of {module.__name__} is not understood ({error!r})"
        warn(untapped[module.__name__])


def _start_afresh() -> None:
    """A forked rank gets its own file. A forked data worker never trains, and so writes none."""
    if current is not None:
        activate(type(current)(current.options))
