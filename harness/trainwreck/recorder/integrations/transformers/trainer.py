"""Hears transformers' Trainer and its subclasses, without adding a callback or touching their loop."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from trainwreck.recorder import attach
from trainwreck.recorder.patching import around
from trainwreck.recorder.recorder import Recorder

# Trainers that are watched on their own, each with what turns the recorder on while it trains or saves.
watched: weakref.WeakKeyDictionary[Any, AbstractContextManager[Any]] = weakref.WeakKeyDictionary()


def tap_trainer(module: ModuleType) -> None:
    around(module.Trainer, "train", _train)
    around(module.CallbackHandler, "call_event", _event)
    _record_when_watched(module.Trainer, "train")
    _record_when_watched(module.Trainer, "save_model")


def _record_when_watched(owner: type, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with watched[trainer] if attach.current is None and trainer in watched else nullcontext():
            return original(trainer, *args, **kwargs)

    setattr(owner, name, wrapper)


def _train(recorder: Recorder, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    outer, recorder.trainer = recorder.trainer, trainer
    try:
        return original(trainer, *args, **kwargs)
    except BaseException as error:
        recorder.end_trainer_run(error)
        raise
    finally:
        recorder.trainer = outer


def _event(
    recorder: Recorder, original: Callable[..., Any], handler: Any, event: str, *args: Any, **kwargs: Any
) -> Any:
    if event == "on_step_end":
        recorder.end_trainer_step(handler)
    elif event == "on_log":
        recorder.logged(handler, args[1].global_step, kwargs.get("logs") or {})
    control = original(handler, event, *args, **kwargs)
    if event == "on_train_begin":
        recorder.begin_trainer_run(handler, args[0], args[1])
    elif event == "on_train_end":
        recorder.end_trainer_run(None)
    return control
