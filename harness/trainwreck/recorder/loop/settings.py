"""The settings that a Run may hold. They are listed by name, so that no path or run name slips in."""

import enum
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from trainwreck.recorder.loop.trained_model import TrainedModel, traits_of
from trainwreck.recorder.process import libraries


def innermost(owner: Any) -> Any:
    """The optimizer inside a scheduler or a wrapper."""
    for _ in range(4):
        owner = getattr(owner, "optimizer", owner)
    return owner


def optimizer_settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    optimizer = innermost(optimizer)
    epsilon = optimizer.param_groups[0].get("eps")
    return {"optimizer": type(optimizer).__name__} | (
        {"epsilon": epsilon} if isinstance(epsilon, float) else {}
    )


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    return scalars(tokenizer, ["bos_token_id", "eos_token_id", "pad_token_id", "padding_side"])


def trainable_settings(trained_model: TrainedModel) -> dict[str, Any]:
    sizes: Counter[str] = Counter()
    for _, weight in trained_model.trainable():
        sizes[str(weight.dtype).removeprefix("torch.")] += (
            libraries.ask("whole_size", weight) or weight.numel()
        )
    return {"trainable": dict(sizes)}


def model_settings(trained_model: TrainedModel) -> dict[str, Any]:
    settings = {
        "encoder_decoder": traits_of(trained_model.model).encoder_decoder,
        "sharded": trained_model.sharded,
        **trainable_settings(trained_model),
        "adapter": False,
    }
    for answer in libraries.answers("model_settings", trained_model.model):
        settings |= answer
    return settings


def scalars(owner: object, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(owner, name, None) for name in names}
    values = {name: value.value if isinstance(value, enum.Enum) else value for name, value in values.items()}
    return {name: value for name, value in values.items() if isinstance(value, bool | int | float | str)}
