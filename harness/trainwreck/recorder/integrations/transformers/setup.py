"""A Trainer's arguments and a model's config, generation config and adapter config."""

import contextlib
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from trainwreck.recorder.integrations.transformers.trainer import TrainerDriver
from trainwreck.recorder.loading.origins import origins_within
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.records.settings import SetupObserver, defaults_of, plain_values

_ARGUMENT_CHOICES = ("metric_for_best_model", "loss_type", "truncation_mode", "train_sampling_strategy")
_MODEL_CHOICES = ("hidden_act", "loss_type", "rope_type")
_ADAPTER_CHOICES = ("bias", "init_lora_weights", "modules_to_save", "target_modules", "task_type")
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")
_LEFT_OUT = ("local_rank", "label2id", "id2label", "deepspeed")  # the last names a version


class TransformersSetup(SetupObserver):
    part = "setup-transformers"

    def values(
        self, model: torch.nn.Module, step_state: StepState, optimizer: torch.optim.Optimizer
    ) -> dict[str, Any]:
        config = getattr(model, "config", None)
        values = _values(self._arguments(), "", _ARGUMENT_CHOICES)
        values |= _values(config, "config.", _MODEL_CHOICES)
        values |= _values(_adapter_config(model), "peft_config.", _ADAPTER_CHOICES)
        values |= _generation_settings(getattr(model, "generation_config", None))
        values["model.gradient_checkpointing"] = any(
            vars(part).get("gradient_checkpointing") is True for part in model.modules()
        )
        return values | (_origin(model, config) if self.run.options.text else {})

    def defaults(self, model: torch.nn.Module) -> dict[str, Any]:
        from transformers import GenerationConfig

        of_the_model = {"model.gradient_checkpointing": False, **_generation_settings(GenerationConfig())}
        return (
            defaults_of(self._arguments())
            | defaults_of(_adapter_config(model), "peft_config.")
            | of_the_model
        )

    def _arguments(self) -> Any:
        driver = self.run.driver
        return driver.arguments if isinstance(driver, TrainerDriver) else None


def _values(config: object, prefix: str, choices: tuple[str, ...]) -> dict[str, Any]:
    own = getattr(config, "__dict__", {})
    return plain_values({name: own[name] for name in own if name not in _LEFT_OUT}, prefix, choices)


def _adapter_config(model: torch.nn.Module) -> Any:
    configs = getattr(model, "peft_config", None)
    return next(iter(configs.values()), None) if isinstance(configs, dict) else None


def _generation_settings(config: object) -> dict[str, Any]:
    """A checkpoint brings its own, which a sampler inherits and a save hands on. A list of ids may spell text."""
    own = getattr(config, "__dict__", {})
    kept = {
        name: one for name, one in own.items() if name == "eos_token_id" or not isinstance(one, list | tuple)
    }
    return plain_values(kept, "generation_config.")


def _origin(model: torch.nn.Module, config: Any) -> dict[str, str]:
    """Only of a model from the Hub: the name of a folder may be anything."""
    name = getattr(config, "name_or_path", None)
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name) or Path(name).exists():
        return {}
    snapshot = re.compile(rf"/models--{re.escape(name.replace('/', '--'))}/snapshots/([0-9a-f]{{40}})/")
    for file in (file for origin in origins_within(model) for file in origin.files):
        if found := snapshot.search(str(file)):
            return {"model.name": name, "model.revision": found[1]}
    with contextlib.suppress(ValueError):  # it is no valid name on the Hub
        if isinstance(try_to_load_from_cache(name, "config.json"), str):
            return {"model.name": name}
    return {}
