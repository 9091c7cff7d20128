"""Stops a loop that trains without ever taking a step that the recorder can count."""

import contextlib
import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from trainwreck.recorder import active
from trainwreck.recorder.brake import Brake
from trainwreck.recorder.imports import when_imported

MOST_PASSES_WITHOUT_A_STEP = 2048  # far more than any gradient accumulation in use
NO_STEP = f"It ran {MOST_PASSES_WITHOUT_A_STEP:,} backward passes with no optimizer step"


def limit_uncounted_passes(stop_file: Path) -> None:
    when_imported("torch", functools.partial(_count_passes, stop_file))


def _count_passes(stop_file: Path, torch: ModuleType) -> None:
    """Both `backward` and `autograd.grad` end in this function. Should it go, the time limit remains."""
    original = getattr(torch.autograd, "_engine_run_backward", None)
    current_pass = getattr(torch._C, "_current_graph_task_id", None)
    if original is None or current_pass is None:
        return
    passes, steps = 0, 0

    @functools.wraps(original)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        nonlocal passes, steps
        if current_pass() == -1:
            passes, steps = (passes + 1 if steps == Brake.steps_in_process else 1), Brake.steps_in_process
            if passes > MOST_PASSES_WITHOUT_A_STEP and active.recorder is not None:
                with contextlib.suppress(OSError):
                    stop_file.write_text(NO_STEP, encoding="utf-8")
                active.recorder.stop()
        return original(*args, **kwargs)

    torch.autograd._engine_run_backward = run_backward
