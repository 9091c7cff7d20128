"""Hears `save_pretrained` of the trained model or of one inside it, and reads a few of its tensors back."""

import re
from pathlib import Path
from typing import Any

import torch

from trainwreck.recorder.integrations.transformers.tokenizers import stop_ids
from trainwreck.recorder.loading.origins import adapted_bases
from trainwreck.recorder.loading.restored import saved_name
from trainwreck.recorder.loop.trained_model import is_sharded
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.state.moments import note_the_state
from trainwreck.recorder.tensors.measures import spread_out
from trainwreck.run.measurements.weights import Save

MOST_TENSORS, COMPARED_ROWS = 16, 4
_MISNAMED_IN_MODEL = re.compile(r"\.base_layer\.|^_orig_mod\.")
_MISNAMED_IN_ADAPTER = re.compile(r"^(base_model\.model\.){2}")


def saved(recorder: Recorder, call: Arguments) -> Listening:
    yield
    model, run = call.args[0], recorder.runs.last_trained()
    if not run or not run.trained_model or run.writer.rank or not call.named().get("is_main_process", True):
        return
    note_the_state(recorder.runs, "save", call.named().get("state_dict") or model)
    if model in adapted_bases or any(part is model for part in run.trained_submodules()):
        recorder.aside("saves", _compare, recorder, model, Path(call["save_directory"]))


def _compare(recorder: Recorder, model: torch.nn.Module, folder: Path) -> None:
    from safetensors import safe_open

    adapters = list(getattr(model, "peft_config", None) or ())
    trained = {saved_name(name, adapters): one for name, one in model.named_parameters() if one.requires_grad}
    # peft leaves its config on the base model too, which then saves itself whole.
    as_adapter = hasattr(type(model), "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)
    paths = sorted(folder.glob("adapter_model.safetensors" if as_adapter else "model*.safetensors"))
    if not paths or not trained or len(adapters) > 1 + ("ref" in adapters):
        return
    files = [safe_open(path, "pt") for path in paths]
    stored = {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118
    saved = {saved_name(key, adapters): tensor for key, tensor in stored.items()}
    # transformers renames some tensors as it saves, so one that is missing by name proves nothing.
    shapes = {name: saved[name].get_shape() for name in trained if name in saved}
    empty = [name for name, shape in shapes.items() if _is_empty(shape, as_adapter)]
    whole = [
        name for name in shapes if name not in empty and trained[name].ndim and not is_sharded(trained[name])
    ]
    # AdaLoRA saves only the ranks that it kept.
    comparable = [name for name in whole if not as_adapter or shapes[name] == list(trained[name].shape)]
    compared = spread_out(comparable, MOST_TENSORS)
    misnamed = _MISNAMED_IN_ADAPTER if as_adapter else _MISNAMED_IN_MODEL
    save = Save(
        adapter=bool(as_adapter),
        stored=len(saved),
        compared=len(compared),
        different=[name for name in compared if not _same(saved[name], trained[name])],
        empty=empty[:MOST_TENSORS],
        lacking=[] if as_adapter else _lacking(model, trained, saved)[:MOST_TENSORS],
        misnamed=[key for key in stored if misnamed.search(key)][:1],
        stop_ids=stop_ids(model),
    )
    recorder.runs.note(save)


def _lacking(model: torch.nn.Module, trained: dict[str, torch.Tensor], saved: dict[str, Any]) -> list[str]:
    """Trainable tensors that the file has under none of their names, where it holds no tensor of an unknown name."""
    if any(is_sharded(one) or not one.is_floating_point() for one in model.parameters()):
        return []
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    own = {saved_name(name): id(one) for name, one in named}
    found = set(map(own.get, saved))
    return [] if None in found else [name for name, one in trained.items() if id(one) not in found]


def _is_empty(shape: list[int], in_an_adapter: bool) -> bool:
    """ZeRO-3 leaves a flat, empty tensor. A pruned adapter has a matrix of rank 0."""
    return 0 in shape and not (in_an_adapter and len(shape) > 1 and any(shape))


def _same(saved: Any, weight: torch.Tensor) -> bool:
    if list(weight.shape) != saved.get_shape():
        return False
    rows = saved[: min(COMPARED_ROWS, len(weight))]
    return torch.equal(rows.nan_to_num(), weight.detach()[:COMPARED_ROWS].to("cpu", rows.dtype).nan_to_num())
