"""The settings that a Run may hold. They are listed by name, so that no path or run name slips in."""

import enum
from collections import Counter
from collections.abc import Iterable
from typing import Any

from trainwreck.recorder import libraries
from trainwreck.recorder.subject import Subject, traits_of


def innermost(owner: Any) -> Any:
    """The optimizer inside a scheduler or a wrapper."""
    for _ in range(4):
        owner = getattr(owner, "optimizer", owner)
    return owner


def optimizer_settings(optimizer: Any) -> dict[str, Any]:
    optimizer = innermost(optimizer)
    epsilon = optimizer.param_groups[0].get("eps")
    return {"optimizer": type(optimizer).__name__} | (
        {"epsilon": epsilon} if isinstance(epsilon, float) else {}
    )


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    return scalars(tokenizer, ["bos_token_id", "eos_token_id", "pad_token_id", "padding_side"])


def model_settings(subject: Subject) -> dict[str, Any]:
    sizes: Counter[str] = Counter()
    for _, weight in subject.trainable():
        sizes[str(weight.dtype).removeprefix("torch.")] += (
            libraries.ask("whole_size", weight) or weight.numel()
        )
    settings = {
        "encoder_decoder": traits_of(subject.model).encoder_decoder,
        "sharded": subject.sharded,
        "trainable": dict(sizes),
        "adapter": False,
    }
    for answer in libraries.answers("model_settings", subject.model):
        settings |= answer
    return settings


def scalars(owner: Any, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(owner, name, None) for name in names}
    values = {name: value.value if isinstance(value, enum.Enum) else value for name, value in values.items()}
    return {name: value for name, value in values.items() if isinstance(value, bool | int | float | str)}
