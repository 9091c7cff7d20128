"""Hears an adapter being loaded, by peft or through a transformers model, and one being used that never was."""

import weakref
from pathlib import Path
from typing import Any

import torch

from trainwreck.recorder.integrations.peft.adapters import belongs_to
from trainwreck.recorder.integrations.transformers.stored import stored_corners
from trainwreck.recorder.loading.loads import compare_names
from trainwreck.recorder.loading.origins import origin_of
from trainwreck.recorder.loading.reporting import may_compare_values, note_load
from trainwreck.recorder.loading.restored import compare_values
from trainwreck.recorder.loop.trained_model import is_sharded
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder

_START_AT_ZERO = {"lora_B", "lora_embedding_A"}
_prompted = weakref.WeakSet[torch.nn.Module]()


def adapter_loaded(recorder: Recorder, call: Arguments) -> Listening:
    with recorder.occupied():  # so that the `load_state_dict` inside is not reported as well
        result = yield
    recorder.aside("loads", _describe, recorder, call, result)


def _describe(recorder: Recorder, call: Arguments, result: Any) -> None:
    model, adapter = call.args[0], call["adapter_name"] or "default"
    if source := call["model_id"]:
        origin = origin_of(model)
        origin.folder, origin.trained = str(source), False
    names = {name for name, _ in model.named_parameters() if belongs_to(name, [adapter])}
    missing = sorted(names.intersection(getattr(result, "missing_keys", ())))
    # Older transformers has no such argument.
    inert = not call.named().get("is_trainable") and _is_inert(model, adapter)
    unexpected = getattr(result, "unexpected_keys", ())
    load = compare_names("adapter", missing, unexpected, tensors=len(names), inert=inert)
    if may_compare_values(recorder, "adapter") and (file := stored_corners(_files(call))):
        load = compare_values(load, model, file, lambda name, _: name in names, adapter)
    note_load(recorder, model, load, bool(missing))


def _files(call: Arguments) -> list[Path]:
    given = call.named()
    if not call["model_id"] or given.get("adapter_state_dict") is not None:
        return []
    subfolder = (given.get("adapter_kwargs") or given).get("subfolder") or ""
    return [Path(call["model_id"], subfolder, "adapter_model.safetensors")]


def before_generating(recorder: Recorder, call: Arguments) -> None:
    model = call.args[0]
    if "peft_config" in vars(model) and model not in _prompted and recorder.is_free():
        _prompted.add(model)
        recorder.aside("loads", _look_for_unread_weights, recorder, model)


def _look_for_unread_weights(recorder: Recorder, model: torch.nn.Module) -> None:
    """A config that peft has saved is marked for inference. One that is made for training is not."""
    configs = model.peft_config
    if configs and all(config.inference_mode and _is_inert(model, name) for name, config in configs.items()):
        recorder.runs.note_if_new(compare_names("adapter", inert=True, at_generate=True))


def _is_inert(model: torch.nn.Module, adapter: str) -> bool:
    """Whether a LoRA adapter is as it was made, and so adds nothing to the base model."""
    own = {name: weight for name, weight in model.named_parameters() if belongs_to(name, [adapter])}
    weights = [weight for name, weight in own.items() if belongs_to(name, _START_AT_ZERO)]
    return bool(weights) and not any(is_sharded(w) or w.is_meta or w.detach().any() for w in weights)
