"""Where a model's weights come from: `from_pretrained`, a Trainer's checkpoint, or the draw at its building."""

import re
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainwreck.recorder.integrations.transformers.stored import stored_corners, stored_json
from trainwreck.recorder.integrations.transformers.tokenizers import vocab_size
from trainwreck.recorder.loading.loads import compare_names
from trainwreck.recorder.loading.origins import origin_of
from trainwreck.recorder.loading.reporting import may_compare_values, note_load
from trainwreck.recorder.loading.restored import compare_values, size_of
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.tensors.corners import Corners, corners_of
from trainwreck.run.measurements.weights import Load, LoadedBy, RandomStart

_THE_MODELS_OWN = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")
_PICKLE = re.compile(r"(?!optimizer|scheduler|scaler|rng_state|training_args).*\.(bin|pt|pth|ckpt)")

# By model: a matrix from its middle, and some of the values that were drawn for it.
_drawn = weakref.WeakKeyDictionary[torch.nn.Module, tuple[weakref.ref[torch.nn.Parameter], Corners]]()


def reading(_: Recorder, call: Arguments) -> None:
    given = call.named()
    files = given.get("checkpoint_files") or given.get("resolved_archive_file") or []  # the latter until 4.49
    origin_of(call["model"]).files = [files] if isinstance(files, str) else list(files)


def pretrained(recorder: Recorder, call: Arguments) -> Listening:
    result = yield
    recorder.aside("loads", _describe, recorder, call["model"], result)


def _describe(recorder: Recorder, model: torch.nn.Module, result: Any) -> None:
    if isinstance(result, tuple):  # transformers 4
        model, missing, unexpected, mismatched = result[:4]
    else:
        missing, unexpected, mismatched = result.missing_keys, result.unexpected_keys, result.mismatched_keys
    names = {name for name, _ in model.named_parameters()}
    missing = sorted(names.intersection(missing))
    origin = origin_of(model)
    origin.fresh = {*missing, *(key if isinstance(key, str) else key[0] for key in mismatched)}
    origin.vocabulary = vocab_size(model)
    load = compare_names("pretrained", missing, unexpected, tensors=len(names))
    if may_compare_values(recorder, "pretrained") and (file := stored_corners(origin.files)):
        load = compare_values(load, model, file, lambda name, _: name in missing)
    note_load(recorder, model, load, bool(missing and unexpected))


def compared_with(folder: Path, model: torch.nn.Module, loader: LoadedBy) -> Load:
    """A Trainer's checkpoint, however it was loaded. It has no `values` where there is no safetensors file."""
    # Further adapters, and the modules of Sentence Transformers, have a folder each.
    paths = sorted([*folder.glob("*"), *folder.glob("*/*")])
    file: dict[str, Corners] = {}
    for number, path in enumerate(paths):
        is_own = path.parent == folder and _THE_MODELS_OWN.fullmatch(path.name)
        prefix = "" if is_own else f"{number}:"  # these names may be another module's too
        file |= {prefix + name: corners for name, corners in stored_corners([path]).items()}
    load = compare_names(loader)
    load = compare_values(load, model, file, lambda _, weight: weight.requires_grad) if file else load
    if (values := load.values) and any(_PICKLE.fullmatch(path.name) for path in paths):
        # That may hold the rest, and is not ours to open.
        return replace(load, values=replace(values, absent=0, unseen=values.unseen + values.absent))
    return load


def built(recorder: Recorder, call: Arguments) -> Listening:
    yield
    model = call.args[0]
    if recorder.is_free() and getattr(model.config, "name_or_path", None):
        matrices = [weight for weight in model.parameters() if weight.ndim > 1]
        middle = matrices[len(matrices) // 2] if matrices else None
        if (drawn := corners_of(middle)) and not all(edge.constant for edge in (*drawn.first, *drawn.last)):
            _drawn[model] = weakref.ref(middle), drawn


def random_start(run: RunState) -> RandomStart | None:
    """Where most of the model was built from a checkpoint's config, and still has the values that were drawn."""
    model = next((part for part in run.trained_submodules() if part in _drawn), None) if _drawn else None
    if model is None:
        return None
    middle, drawn = _drawn.pop(model)
    now, size = corners_of(middle()), size_of(model.parameters())
    whole = sum(size_of(root.parameters()) for root in run.trained_modules)
    if now is None or not now.equals(drawn) or 2 * size <= whole:
        return None
    frozen = size_of(weight for weight in model.parameters() if not weight.requires_grad)
    return RandomStart(same_architecture=_is_as_saved(model.config), frozen=frozen / size)


def _is_as_saved(config: Any) -> bool:
    """False too where the config came from a folder with no weights, or cannot be found again."""
    folder = Path(config.name_or_path)
    has_weights = any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "pytorch_model*.bin"))
    saved = stored_json(config.name_or_path, "config.json")
    if saved is None or (folder.exists() and not has_weights):
        return False
    sizes = {name: value for name, value in saved.items() if type(value) is int and not name.endswith("_id")}
    return all(getattr(config, name, value) == value for name, value in sizes.items())
