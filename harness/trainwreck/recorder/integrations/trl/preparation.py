"""Hears trl prepare the user's data set, which is the last moment at which its rows are still its rows."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from trainwreck.recorder.integrations.trl.source import TOKEN_COLUMNS, Source
from trainwreck.recorder.patching import around
from trainwreck.recorder.recorder import Recorder


def tap_preparation(module: ModuleType) -> None:
    for trainer in list(vars(module).values()):
        defined_here = isinstance(trainer, type) and trainer.__module__ == module.__name__
        if defined_here and "_prepare_dataset" in vars(trainer):
            around(trainer, "_prepare_dataset", _prepare)


def _prepare(
    recorder: Recorder, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any
) -> Any:
    source = recorder.guard("rows", _source, original, trainer, args, kwargs)
    if source is None:
        return original(trainer, *args, **kwargs)
    with _following_maps(source):
        prepared = original(trainer, *args, **kwargs)
    # Old versions do not say which data set this is, and prepare the training set first.
    recorder.sources.setdefault(trainer, source)
    return prepared


def _source(original: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Source | None:
    given = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
    if given.get("dataset_name", "train") != "train":
        return None
    source = Source(given["dataset"], formatter=given.get("formatting_func"))
    if _has_tokens(source.dataset):
        source.tokenized = source.dataset
    return source


def _has_tokens(dataset: Any) -> bool:
    columns = getattr(dataset, "column_names", None) or ()
    return hasattr(dataset, "__len__") and any(name in columns for name in TOKEN_COLUMNS)


@contextmanager
def _following_maps(source: Source) -> Iterator[None]:
    """Note the first tokenized data set that comes from the user's by maps that keep every row in place."""
    dataset_class = sys.modules["datasets"].Dataset
    original, aligned = dataset_class.map, [source.dataset]

    def map_and_follow(dataset: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(dataset, *args, **kwargs)
        if (
            source.tokenized is None
            and any(dataset is known for known in aligned)
            and len(result) == len(dataset)
        ):
            aligned.append(result)
            source.tokenized = result if _has_tokens(result) else None
        return result

    dataset_class.map = map_and_follow
    try:
        yield
    finally:
        dataset_class.map = original
