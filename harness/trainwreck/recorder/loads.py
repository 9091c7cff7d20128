"""Hears weights being loaded, and whether their names matched the model's."""

import inspect
import itertools
from collections.abc import Callable, Collection, Mapping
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
    twins = _twins(result.missing_keys, result.unexpected_keys)
    # Loading a part of a file on purpose is common, so only a file that is mostly misnamed counts.
    if twins and 2 * len(twins) >= len(offered):
        _note_lost(recorder, model, "state_dict", len(twins), len(offered), twins[0])
    elif origin and origin.failed_load and len(offered) > len(result.unexpected_keys):
        _note_whole(recorder, model, "state_dict")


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
    if twins := _twins(missing, unexpected):
        _note_lost(recorder, model, "pretrained", len(twins), len(names), twins[0])
    elif 2 * len(missing) > len(names) and 2 * len(unexpected) > len(missing):
        _note_lost(recorder, model, "pretrained", len(missing), len(names), (missing[0], min(unexpected)))
    else:
        _note_whole(recorder, model, "pretrained")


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
    unexpected = getattr(result, "unexpected_keys", ())
    if missing and (unexpected or 2 * len(missing) > len(names)):
        example = next(iter(_twins(missing, unexpected)), (missing[0], min(unexpected, default=None)))
        _note_lost(recorder, model, "adapter", len(missing), len(names), example)
    elif not given.get("is_trainable") and is_inert(model, adapter):
        note_if_new(recorder, Load(loader="adapter", lost=0, inert=True))
    else:
        _note_whole(recorder, model, "adapter")


def _note_lost(
    recorder: Recorder,
    model: Any,
    loader: LoadedBy,
    lost: int,
    expected: int,
    example: tuple[str, str | None],
) -> None:
    origin = origin_of(model)
    origin.failed_load = origin.failed_load or next(_numbers)
    names: Any = {"in_model": example[0], "in_file": example[1]}
    counts: Any = {"lost": lost, "expected": expected, "number": origin.failed_load}
    note_if_new(recorder, Load(loader=loader, **counts, **names))


def _note_whole(recorder: Recorder, model: Any, loader: LoadedBy) -> None:
    origin = origins.get(model)
    if origin and origin.failed_load:
        number, origin.failed_load = origin.failed_load, None
        recorder.note(Load(loader=loader, lost=0, makes_up_for=number))
    else:
        note_if_new(recorder, Load(loader=loader, lost=0))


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
