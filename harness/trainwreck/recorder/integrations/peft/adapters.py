"""Whether a run's adapter can train, and whether its file will hold all that the run depends on.

Adapters are read off a model by the names of its weights, which every version and method spells alike.
"""

import re
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch

from trainwreck.recorder.integrations.transformers.library import embedding_layers
from trainwreck.recorder.integrations.transformers.tokenizers import vocab_size
from trainwreck.recorder.loading.origins import adapted_bases, origins
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import plain_name, unwrap, weights_in
from trainwreck.recorder.process.libraries import Library
from trainwreck.recorder.records.base import Observer
from trainwreck.run.measurements.weights import Adapter

MAX_NAMES = 8
_PEFT_PARTS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_EMBEDDING_NAMES = ("embed_tokens", "lm_head")  # peft saves both tables whole where one of these is a target


class AdapterSetup(Observer):
    """Writes `Adapter` once, for a model that has one."""

    part = "adapter"
    _called: Callable[[], torch.nn.Module | None] | None = None

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        self._called = weakref.ref(call.module())

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        self._describe(optimizer and sum(weight.requires_grad for weight in weights_in(optimizer)))
        self.sleep_until()

    def end(self) -> None:
        """With nothing to train, the first backward pass raises, and there is no update to wait for."""
        if not self.wakes_at:
            self._describe(None)

    def _describe(self, to_update: int | None) -> None:
        trained = self.run.trained_model
        called = trained.modules if trained else [self._called and self._called()]
        models = [unwrap(model)[0] for model in called if model is not None]
        # A user's own module may hold the one with the adapters.
        host = next((part for model in models for part in model.modules() if _configs(part)), None)
        if host is None:
            return
        adapted_bases.add(base_of(host))
        configs = host.peft_config
        named = [(name, weight) for model in models for name, weight in model.named_parameters()]
        own = [w for name, w in named if belongs_to(name, configs) and "modules_to_save" not in name]
        if not own:  # a method, or a sharding, that names its weights otherwise
            return
        trainable = sum(weight.requires_grad for weight in own)
        self.run.note(
            Adapter(
                weights=len(own),
                trainable=trainable,
                other_trainable=sum(weight.requires_grad for _, weight in named) - trainable,
                trainable_heads=sum(w.requires_grad for name, w in named if "modules_to_save" in name),
                to_update=to_update,
                inference_mode=all(config.inference_mode for config in configs.values()),
                merged=any(vars(layer).get("merged_adapters") for layer in host.modules()),
                **_unsaved(host),
                **_targets(host),
            )
        )


class Peft(Library):
    observers = (AdapterSetup,)

    def name_of(self, model: torch.nn.Module) -> str | None:
        return f"{type(base_of(model)).__name__} with an adapter" if hasattr(model, "peft_config") else None

    def model_settings(self, model: torch.nn.Module) -> dict[str, Any]:
        return {"adapter": hasattr(model, "peft_config")}


def _configs(module: torch.nn.Module) -> Any:
    # Asking each of a model's thousands of modules for an attribute that it lacks is slow.
    return ("peft_config" in vars(module) or hasattr(type(module), "peft_config")) and module.peft_config


def base_of(host: torch.nn.Module) -> torch.nn.Module:
    return host.get_base_model() if hasattr(host, "get_base_model") else host


def belongs_to(name: str, adapters: Collection[str]) -> bool:
    return any(part in adapters for part in name.split("."))


def _unsaved(host: torch.nn.Module) -> dict[str, Any]:
    """peft saves what has an adapter's name in it, biases on request, and the embeddings in two events."""
    configs, base = host.peft_config, base_of(host)
    origin = origins.get(base)
    fresh = origin.fresh if origin else set()
    if getattr(base, "base_model", None) is base:
        # A bare encoder computes its pooler, and few scripts use it.
        fresh = {name for name in fresh if "pooler" not in name}
    targets = {name for config in configs.values() for name in _listed_targets(config)}
    resized = origin is None or origin.vocabulary != vocab_size(base)
    layers = embedding_layers(base) if resized or targets.intersection(_EMBEDDING_NAMES) else ()
    tables = {id(weight) for layer in layers if layer is not None for weight in layer.parameters()}
    saves_biases = any(getattr(config, "bias", "none") != "none" for config in configs.values())
    unsaved = {}
    for name, weight in base.named_parameters():
        is_saved = (
            belongs_to(name, configs) or id(weight) in tables or (saves_biases and name.endswith("bias"))
        )
        if not is_saved and "original_module" not in name:
            unsaved[_PEFT_PARTS.sub("", plain_name(name))] = weight.requires_grad
    return {
        "fresh_unsaved": _modules_of([name for name in unsaved if name in fresh]),
        "trained_unsaved": _modules_of([name for name in unsaved if unsaved[name] and name not in fresh]),
    }


def _modules_of(parameters: list[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in parameters))[:MAX_NAMES]


def _listed_targets(config: Any) -> list[str]:
    targets = getattr(config, "target_modules", None)
    return [] if targets is None or isinstance(targets, str) else list(targets)


def _targets(host: torch.nn.Module) -> dict[str, Any]:
    modules = [f".{plain_name(name)}" for name, _ in host.named_modules()]
    unmatched = {
        target
        for config in host.peft_config.values()
        for target in _listed_targets(config)
        if not any(name.endswith(f".{target}") for name in modules)
        and not any(target in name for name in getattr(config, "target_parameters", None) or ())
    }
    unadapted = {
        name.removesuffix(".weight").rpartition(".")[2]
        for name, weight in (host.named_parameters() if unmatched else ())
        if weight.ndim > 1 and "base_layer" not in name and not belongs_to(name, host.peft_config)
    }
    return {
        "unmatched_targets": sorted(unmatched)[:MAX_NAMES],
        "unadapted": sorted(unadapted)[: 4 * MAX_NAMES],
    }
