"""Hears which data set indices a DataLoader drew for each batch that it yields."""

from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainwreck.recorder.patching import around
from trainwreck.recorder.recorder import Recorder


def tap_loaders() -> None:
    around(_BaseDataLoaderIter, "_next_index", _next_index)
    around(_BaseDataLoaderIter, "__next__", _next_batch)


def _next_index(recorder: Recorder, original: Callable[..., Any], iterator: Any) -> Any:
    indices = original(iterator)
    recorder.guard("rows", recorder.draws.ordered, iterator, indices)
    return indices


def _next_batch(recorder: Recorder, original: Callable[..., Any], iterator: Any) -> Any:
    batch = original(iterator)
    recorder.guard("rows", recorder.draws.delivered, iterator, batch)
    return batch
