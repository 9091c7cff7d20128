"""`no-checkpointing`: a checkpointed function is simply called."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from trainwreck.why.patches import experiment


@experiment.around
def checkpoint(original: Callable[..., Any], /, function: Any, *args: Any, **kwargs: Any) -> Any:
    if experiment.current.change == "no-checkpointing":
        its_own = {*inspect.signature(original).parameters, "preserve_rng_state"}
        return function(*args, **{name: value for name, value in kwargs.items() if name not in its_own})
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        experiment.heard.checkpointing = True
    return original(function, *args, **kwargs)
