"""`shuffled`: a DataLoader draws the same rows in batches of the same sizes, in another order."""

import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from numbers import Integral
from typing import Any

from trainwreck.why.patches import experiment

KEPT_INDICES = 256
DRAWS_AT_A_TIME = 200_000  # a sampler may never end
BUFFER_ROWS, BUFFER_BYTES = 10_000, 2**30  # of a stream

_drawn: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_passes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@experiment.around
def hear_indices(next_index: Callable[..., Any], iterator: Any) -> Any:
    indices = next_index(iterator)
    drawn = experiment.heard.drawn = _drawn.setdefault(iterator, [])
    if len(drawn) < KEPT_INDICES:
        drawn.extend(_rows_of(indices))
    return indices


@experiment.around
def shuffle_indices(reset: Callable[..., Any], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    reset(iterator, loader, *args, **kwargs)
    # The seed is the pass, so that loaders which are zipped stay paired, and so do ranks that split each batch.
    _passes[loader] = _passes.get(loader, 0) + 1
    iterator._sampler_iter = _permuted(iterator._sampler_iter, random.Random(_passes[loader]))


def _rows_of(draw: Any) -> list[Any]:
    return list(draw) if isinstance(draw, list | tuple) else [draw]


def _permuted(draws: Iterator[Any], chance: random.Random) -> Iterator[Any]:
    """Each row stands in for another, so a sampler that repeats rows, as GRPO's does, still repeats them."""
    for first in draws:
        if not all(isinstance(row, Integral) for row in _rows_of(first)):
            yield first
            continue
        chunk = [first, *islice(draws, DRAWS_AT_A_TIME)]
        rows = sorted({row for draw in chunk for row in _rows_of(draw)})
        other = dict(zip(rows, chance.sample(rows, len(rows)), strict=True))
        for draw in chunk:
            yield [other[row] for row in draw] if isinstance(draw, list | tuple) else other[draw]


@experiment.around
def shuffle_stream(create: Callable[..., None], fetcher: Any, *args: Any, **kwargs: Any) -> None:
    create(fetcher, *args, **kwargs)
    fetcher.dataset_iter = _through_a_buffer(fetcher.dataset_iter, random.Random(0))


def _through_a_buffer(rows: Iterator[Any], chance: random.Random) -> Iterator[Any]:
    buffer: list[Any] = []
    size = 0
    for row in rows:
        if len(buffer) < BUFFER_ROWS and size < BUFFER_BYTES:
            buffer.append(row)
            size += _bytes_of(row)
        else:
            place = chance.randrange(len(buffer))
            yield buffer[place]
            buffer[place] = row
    chance.shuffle(buffer)
    yield from buffer


def _bytes_of(row: Any) -> int:
    """Roughly. A list is taken to hold Python numbers."""
    parts = row.values() if isinstance(row, Mapping) else row if isinstance(row, tuple) else [row]
    return sum(
        32 * len(part) if isinstance(part, list) else part.nbytes if hasattr(part, "nbytes") else 0
        for part in parts
    )
