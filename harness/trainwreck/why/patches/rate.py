"""`lower-rate` and `higher-rate`: the rate is scaled while an optimizer steps, so any schedule keeps its shape."""

import threading
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainwreck.why.patches import experiment


class _Stepping(threading.local):
    depth = 0  # an optimizer may step another, or its own base class
    rates: list[tuple[dict[str, Any], Any]]


_stepping = _Stepping()


def install(*_: Any) -> None:
    register_optimizer_step_pre_hook(_scale)
    register_optimizer_step_post_hook(_restore)


@torch._disable_dynamo
def _scale(optimizer: Any, *_: Any) -> None:
    _stepping.depth += 1
    if _stepping.depth > 1:
        return
    groups = [group for group in optimizer.param_groups if group.get("lr") is not None]
    factor = experiment.current.factor
    _stepping.rates = [(group, group["lr"]) for group in groups if factor != 1]
    for group, rate in _stepping.rates:
        group["lr"] = rate * factor
    experiment.heard.rate = max((float(group["lr"]) for group in groups), default=None)


@torch._disable_dynamo
def _restore(*_: Any) -> None:
    _stepping.depth -= 1
    if not _stepping.depth:
        for group, rate in _stepping.rates:
            group["lr"] = rate
