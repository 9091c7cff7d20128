"""`no-clipping`: the norm is still computed and returned, and the gradient is left as it is."""

import math
from collections.abc import Callable
from typing import Any

import torch

from trainwreck.recorder.loop.trained_model import local
from trainwreck.why.patches import experiment


@experiment.around
def by_norm(
    clip: Callable[..., None], parameters: Any, max_norm: float, total_norm: Any, *args: Any, **kwargs: Any
) -> None:
    if experiment.current.change != "no-clipping":
        whole = total_norm.full_tensor() if hasattr(total_norm, "placements") else total_norm
        _hear(float(whole), float(max_norm))
        clip(parameters, max_norm, total_norm, *args, **kwargs)


@experiment.around
def by_value(
    clip: Callable[..., None], parameters: Any, clip_value: float, *args: Any, **kwargs: Any
) -> None:
    if experiment.current.change != "no-clipping":
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
        _hear(max((float(one.abs().max()) for one in gradients if one.numel()), default=0), float(clip_value))
        clip(weights, clip_value, *args, **kwargs)


def _hear(size: float, limit: float) -> None:
    if limit < size < math.inf:
        factor = size / limit if limit > 0 else math.inf
        experiment.heard.clipped_by = max(experiment.heard.clipped_by or 0, factor)
