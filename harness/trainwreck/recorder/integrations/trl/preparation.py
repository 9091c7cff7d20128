"""Hears trl prepare the user's data set, which is the last moment at which its rows are still its rows."""

import contextlib
import inspect
import threading
from typing import Any

from trainwreck.recorder.integrations.inventory import PREPARATION, SCORING
from trainwreck.recorder.integrations.trl.rewards import scored
from trainwreck.recorder.integrations.trl.source import TOKEN_COLUMNS, Source, sources
from trainwreck.recorder.process.patching import Arguments, Listening, wrap
from trainwreck.recorder.process.recorder import Recorder


class _InPreparation(threading.local):
    source: Source | None = None
    aligned: tuple[Any, ...] = ()  # data sets that have the source's rows, in its order


_now = _InPreparation()


def follow_subclasses(trainer: Any, _: str) -> None:
    def on_subclass(subclass: Any, /, **settings: Any) -> None:
        super(trainer, subclass).__init_subclass__(**settings)
        _follow(subclass)

    trainer.__init_subclass__ = classmethod(on_subclass)
    existing = trainer.__subclasses__()
    for subclass in existing:
        existing += [one for one in subclass.__subclasses__() if one not in existing]
        _follow(subclass)


def _follow(subclass: Any) -> None:
    for patch, listener in ((PREPARATION, prepare), (SCORING, scored)):
        if inspect.isfunction(vars(subclass).get(method := patch.target.rpartition(".")[2])):
            with contextlib.suppress(TypeError):  # someone else's method of the same name
                wrap(subclass, method, listener, patch)


def prepare(_: Recorder, call: Arguments) -> Listening:
    trainer = call.args[0]
    # Old versions do not say which data set this is, and prepare the training set first.
    if _now.source is not None or trainer in sources or call.named().get("dataset_name", "train") != "train":
        return
    source = Source(call["dataset"], formatter=call.named().get("formatting_func"))
    if _has_tokens(source.dataset):
        source.tokenized = source.dataset
    _now.source, _now.aligned = source, (source.dataset,)
    try:
        yield
    finally:
        _now.source, _now.aligned = None, ()
    sources[trainer] = source


def mapped(_: Recorder, call: Arguments) -> Listening:
    """Note the first tokenized data set that comes from the user's by maps that keep every row in place."""
    source, dataset = _now.source, call.args[0]
    if source is not None and source.tokenized is None and any(dataset is known for known in _now.aligned):
        result = yield
        if len(result) == len(dataset):
            _now.aligned += (result,)
            source.tokenized = result if _has_tokens(result) else None


def _has_tokens(dataset: Any) -> bool:
    columns = getattr(dataset, "column_names", None) or ()
    return hasattr(dataset, "__len__") and any(name in columns for name in TOKEN_COLUMNS)
