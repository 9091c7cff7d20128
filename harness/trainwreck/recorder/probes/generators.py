"""Puts back the random generators that a model may draw from."""

import inspect
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from trainwreck.recorder.calls import default_generators


@contextmanager
def undisturbed_generators(modules: Iterable[Any] = (), function: Any = None) -> Iterator[None]:
    """The global ones, and those that the modules hold, or that their code or the function names."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for generator in default_generators():
            restore.callback(generator.set_state, generator.get_state())
        for value in (*_within_reach(list(modules)), *_named_by(function, set())):
            if type(value) is random.Random:
                restore.callback(value.setstate, value.getstate())
            elif type(value) is np.random.RandomState:
                restore.callback(value.set_state, value.get_state(legacy=False))
            elif type(value) is np.random.Generator:
                restore.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        yield


def _within_reach(modules: list[Any]) -> Iterator[Any]:
    """Not every generator of the process: one that a loader's thread draws from must go on."""
    for module in modules:
        yield from vars(module).values()
    for forward in {type(module).forward for module in modules}:
        yield from _named_by(inspect.unwrap(forward), set())


def _named_by(function: Any, seen: set[Any]) -> Iterator[Any]:
    """Its globals and closure, and those of the functions of the same file that it calls."""
    if not hasattr(function, "__code__") or function in seen:
        return
    seen.add(function)
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is still empty
            values.append(cell.cell_contents)
    for value in values:
        yield value
        if type(value) is type(function) and value.__globals__ is function.__globals__:
            yield from _named_by(value, seen)
