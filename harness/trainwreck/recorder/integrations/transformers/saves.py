"""Hears `save_pretrained` of the trained model, or of a model inside it."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from trainwreck.recorder.integrations.transformers.saved_files import compare_saved
from trainwreck.recorder.integrations.transformers.stop_tokens import stop_ids
from trainwreck.recorder.origins import adapted_bases
from trainwreck.recorder.patching import around
from trainwreck.recorder.recorder import Recorder
from trainwreck.run.events.weights import Save


def tap_transformers_saves(module: ModuleType) -> None:
    around(module.PreTrainedModel, "save_pretrained", _save)


def tap_peft_saves(module: ModuleType) -> None:
    around(module.PeftModel, "save_pretrained", _save)


def _save(recorder: Recorder, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    if kwargs.get("is_main_process", True):
        recorder.aside("saves", _compare, recorder, model, args[0] if args else kwargs["save_directory"])
    return result


def _compare(recorder: Recorder, model: Any, folder: str) -> None:
    run = recorder.last_trained()
    if run is None or run.journal.rank or run.subject is None:
        return
    was_trained = any(module is model for trained in run.subject.modules for module in trained.modules())
    if (was_trained or model in adapted_bases) and (found := compare_saved(model, Path(folder))):
        recorder.note(Save(**found, stop_ids=stop_ids(model)))
