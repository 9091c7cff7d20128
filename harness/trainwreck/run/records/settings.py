"""The settings of a run. They are listed by name, so that no path or run name slips in."""

from dataclasses import field
from typing import Any

from trainwreck.run.records.base import Event, Fields, Public, Record, SettingValues


class Settings(Record):
    """Some of the run's settings. Later ones add to earlier ones."""

    values: dict[str, Any]


class Setup(Event, parts=("setup", "setup-transformers", "setup-peft")):
    """Versions, arguments and configuration: numbers, flags and choices, and never a path or a name."""

    values: SettingValues[dict[str, bool | int | float | str | None]]
    is_default: Public[dict[str, bool]] = field(default_factory=dict)  # of those whose class has a default


class OutputHead(Fields):
    names: Public[list[str]]  # more than one where it is tied
    row_norm: float
    width: int


# The settings that detectors judge by. The reader holds each to its type.
SETTING_TYPES: dict[str, Any] = {
    "adapter": bool,
    "adversarial": bool,  # the loss goes through a model that another optimizer trains, as in a GAN
    "attention": str,
    "beta": float,
    "data_parallel": bool,  # the ranks should get different batches
    "bos_token_id": int,
    "eos_token_id": int,
    "epsilon": float,
    "first_checksum": float | None,
    "first_step": int,
    "max_length": int,
    "max_steps": int,
    "objective": str,  # absent where the loss is a likelihood
    "optimizer": str,
    "output_head": OutputHead | None,
    "pad_token_id": int,
    "padding_side": str,
    "pretrained": bool,
    "sharded": bool,
    "trainer": str,
    "vocab_size": int,
    "warmup_steps": float,
    "wrappers": list[str],
}
