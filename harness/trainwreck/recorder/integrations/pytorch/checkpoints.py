"""Hears a plain loop read a checkpoint, and what it restores from it. It only fills in `origins`."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch

from trainwreck.recorder import origins
from trainwreck.recorder.patching import around
from trainwreck.recorder.recorder import Recorder

# The first tensor of each state dict in the latest file that also held an optimizer -> that optimizer's peak rate.
_saved_with_optimizer: dict[tuple[Any, ...], float] = {}


def tap_checkpoints(_: ModuleType) -> None:
    around(torch.serialization, "load", _load)
    torch.load = torch.serialization.load  # one object under both names, or pickle would refuse it
    around(torch.optim.Optimizer, "load_state_dict", _restore)
    around(torch.optim.lr_scheduler.LRScheduler, "__init__", _scheduler_created)


def _load(recorder: Recorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loaded = original(*args, **kwargs)
    # Data sets call this for every sample, from any thread, so it must not pause the recorder.
    if isinstance(loaded, dict):
        recorder.guard("checkpoints", _look_inside, loaded)
    return loaded


def _look_inside(checkpoint: dict[Any, Any]) -> None:
    parts = [part for part in checkpoint.values() if isinstance(part, dict)]
    optimizer = next((part for part in parts if "param_groups" in part and part.get("state")), None)
    if optimizer is not None:
        _saved_with_optimizer.clear()
        marks = filter(None, map(_mark, parts))
        _saved_with_optimizer.update(dict.fromkeys(marks, origins.peak_rate(optimizer["param_groups"])))


def _mark(state: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """Knows the weights again after their keys were renamed, and holds no reference to them."""
    first: Any = next(iter(state.values()), None)
    return (id(first), first.data_ptr(), first.shape) if type(first) is torch.Tensor else None


def remember_optimizer(model: Any, offered: Mapping[str, Any]) -> None:
    mark = _mark(offered) if _saved_with_optimizer else None
    if mark is not None and mark in _saved_with_optimizer:
        origin = origins.origin_of(model)
        origin.optimizer_rate, origin.trained = _saved_with_optimizer[mark], False


def _restore(
    recorder: Recorder, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    result = original(optimizer, *args, **kwargs)
    recorder.guard("checkpoints", _remember_rate, optimizer)
    return result


def _remember_rate(optimizer: Any) -> None:
    if optimizer.state:  # accelerate reloads an empty state, to move it to the device
        origins.restored_rates[optimizer] = max(
            float(group.get("lr") or 0) for group in optimizer.param_groups
        )


def _scheduler_created(
    recorder: Recorder, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any
) -> None:
    original(scheduler, *args, **kwargs)
    recorder.guard("checkpoints", origins.schedulers.add, scheduler)
