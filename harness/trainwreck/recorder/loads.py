"""Hears weights being loaded, and whether their names matched the model's."""

import inspect
import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from trainwreck.recorder.distinct_events import note_if_new
from trainwreck.recorder.integrations.peft.adapters import belongs_to, is_inert
from trainwreck.recorder.integrations.pytorch.checkpoints import remember_optimizer
from trainwreck.recorder.origins import origin_of, origins
from trainwreck.recorder.patching import around
from trainwreck.recorder.recorder import Recorder
from trainwreck.recorder.settings import vocab_size
from trainwreck.run.events.weights import Load, LoadedBy

_WRAPPING = {
    "module",
    "_orig_mod",
    "base_model",
    "model",
    "base_layer",
    "default",
    "_checkpoint_wrapped_module",
}
_numbers = itertools.count(1)


def tap_state_dicts(torch: ModuleType) -> None:
    around(torch.nn.Module, "load_state_dict", _load_state_dict)


def tap_pretrained(module: ModuleType) -> None:
    owner = module.PreTrainedModel
    name = (
        "_finalize_model_loading" if hasattr(owner, "_finalize_model_loading") else "_load_pretrained_model"
    )
    bound = vars(owner)[name]  # a static method or a class method, by the version
    setattr(owner, name, bound.__func__)
    around(owner, name, _load_pretrained)
    setattr(owner, name, type(bound)(vars(owner)[name]))
    around(owner, "load_adapter", _load_adapter)


def tap_adapters(module: ModuleType) -> None:
    around(module.PeftModel, "load_adapter", _load_adapter)


def _load_state_dict(
    recorder: Recorder, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    result = original(model, *args, **kwargs)
    if not recorder.busy:
        recorder.aside(
            "loads", _after_state_dict, recorder, model, args[0] if args else kwargs["state_dict"], result
        )
    return result


def _after_state_dict(recorder: Recorder, model: Any, offered: Mapping[str, Any], result: Any) -> None:
    remember_optimizer(model, offered)
    origin = origins.get(model)
    if origin:
        origin.fresh &= set(result.missing_keys)
    load = _compared("state_dict", result.missing_keys, result.unexpected_keys)
    _note(recorder, model, replace(load, offered=len(offered)), mismatched=load.misnamed > 0)


def _load_pretrained(recorder: Recorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    recorder.aside("loads", _after_pretrained, recorder, args[0] if args else kwargs.get("model"), result)
    return result


def _after_pretrained(recorder: Recorder, model: Any, result: Any) -> None:
    if isinstance(result, tuple):  # transformers 4
        model, missing, unexpected, mismatched = result[:4]
    else:
        missing, unexpected, mismatched = result.missing_keys, result.unexpected_keys, result.mismatched_keys
    names = {name for name, _ in model.named_parameters()}
    missing = sorted(names.intersection(missing))
    origin = origin_of(model)
    origin.fresh = {*missing, *(key if isinstance(key, str) else key[0] for key in mismatched)}
    origin.vocabulary = vocab_size(model)
    load = _compared("pretrained", missing, unexpected)
    _note(recorder, model, replace(load, tensors=len(names)), mismatched=bool(missing and unexpected))


def _load_adapter(recorder: Recorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with recorder.occupied():  # so that the `load_state_dict` inside is not reported as well
        result = original(*args, **kwargs)
    recorder.aside("loads", _after_adapter, recorder, original, args, kwargs, result)
    return result


def _after_adapter(
    recorder: Recorder, method: Callable[..., Any], args: Any, kwargs: Any, result: Any
) -> None:
    given = inspect.signature(method).bind(*args, **kwargs).arguments
    model, adapter = args[0], given.get("adapter_name") or "default"
    if source := given.get("model_id") or given.get("peft_model_id"):
        origin = origin_of(model)
        origin.folder, origin.trained = str(source), False
    names = {name for name, _ in model.named_parameters() if belongs_to(name, [adapter])}
    missing = sorted(names.intersection(getattr(result, "missing_keys", ())))
    load = _compared("adapter", missing, getattr(result, "unexpected_keys", ()))
    inert = not given.get("is_trainable") and is_inert(model, adapter)
    _note(recorder, model, replace(load, tensors=len(names), inert=inert), mismatched=bool(missing))


def _compared(loader: LoadedBy, missing: Collection[str], unexpected: Collection[str]) -> Load:
    twins = _twins(missing, unexpected)
    in_model, in_file = twins[0] if twins else (min(missing, default=None), min(unexpected, default=None))
    return Load(
        loader=loader,
        missing=len(missing),
        unexpected=len(unexpected),
        misnamed=len(twins),
        in_model=in_model,
        in_file=in_file,
    )


def _note(recorder: Recorder, model: Any, load: Load, mismatched: bool) -> None:
    """A script can load thousands of times, so only loads that tell something new are written."""
    origin = origin_of(model) if mismatched else origins.get(model)
    if origin and mismatched:
        origin.load_number = origin.load_number or next(_numbers)
    if origin is None or origin.load_number is None:
        note_if_new(recorder, load, (load.loader, load.inert))
        return
    numbered = replace(load, model=origin.load_number)
    if mismatched or load.unexpected:
        # Each fold of a cross-validation loads one body under a new head.
        note_if_new(
            recorder, numbered, load if load.loader == "pretrained" and not load.misnamed else numbered
        )
    else:
        origin.load_number = None
        recorder.note(numbered)


def _twins(missing: Collection[str], unexpected: Collection[str]) -> list[tuple[str, str]]:
    """Names in the model and in the file that differ only by a wrapper or a prefix."""
    if not missing or not unexpected:
        return []
    wanted = {_bare(name): name for name in missing}
    endings = {ending: name for bare, name in wanted.items() for ending in _endings(bare)}
    twins = []
    for key in sorted(unexpected):
        bare = _bare(key)
        shorter = next((wanted[ending] for ending in [bare, *_endings(bare)] if ending in wanted), None)
        if name := shorter or endings.get(bare):
            twins.append((name, key))
    return twins


def _bare(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPING)


def _endings(parts: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Those that still name a module: every layer has a `weight`."""
    return [parts[start:] for start in range(1, len(parts) - 1)]
