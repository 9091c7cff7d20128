"""The rows of `tensors`, from the few values that a recording keeps of each."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trainwreck.analysis.tables.values import Fields
from trainwreck.run.derive.updates import floats, smallest_kept
from trainwreck.run.measurements.fingerprints import SAMPLED_VALUES, StartingWeights, TensorPrints
from trainwreck.run.model import Run
from trainwreck.run.records.state import State, TensorState, name_in_any_copy
from trainwreck.run.redaction import HIDDEN


def tensor_rows(run: Run) -> Iterator[Fields]:
    for saved in run.saved.tensors if run.saved else ():
        yield _described(saved) | {"phase": "save"}
    start = {name: one for event in run.events_of(StartingWeights) for name, one in event.tensors.items()}
    # More values than `StartingWeights` has, and the same as in later rows.
    begun = {
        one.name: one.values
        for state in run.events_of(State)
        if state.moment == "start"
        for one in state.tensors
    }
    for name, one in start.items():
        values = one.values if begun.get(name) in (None, HIDDEN) else floats(begun[name])[:SAMPLED_VALUES]
        yield _described(one) | {"phase": "start", "step": 0, "name": name, "rms": _rms(values)}
    first: dict[str, Any] = {}
    for event in run.events_of(TensorPrints):
        if event.before == HIDDEN:
            continue
        before, after = (floats(text).reshape(-1, SAMPLED_VALUES) for text in (event.before, event.after))
        for name, norm, old, new in zip(event.names, event.norms, before, after, strict=False):
            row = _described(start[name]) if name in start else {}
            row |= {"phase": "step", "step": event.step, "name": name, "trainable": True, "grad_norm": norm}
            yield row | {"rms": _rms(new), "moved": _rms(new, first.setdefault(name, old))}
    yield from _others(run)


def _others(run: Run) -> Iterator[Fields]:
    """Frozen parameters and buffers at a step, and any model that was evaluated, loaded, merged or saved."""
    states = [one for one in run.events_of(State) if one.nth_step or one.rank == run.ranks[0].rank]
    known = [(state, one) for state in states for one in state.tensors if one.values not in (None, HIDDEN)]
    of_the_run = [one for state, one in reversed(known) if state.moment in ("start", "step")]
    first = {name_in_any_copy(one.name): one for one in of_the_run} | {one.name: one for one in of_the_run}
    has_stepped = False
    for state, one in known:
        has_stepped |= state.moment == "step"
        if state.moment != "start" and (state.moment, one.role) != ("step", "trainable"):
            yield _described(one) | {
                "phase": "eval" if state.moment == "evaluation" else state.moment,
                "step": state.step - (not has_stepped),
                "line": state.line,
                "trainable": None if one.role == "stored" else one.role == "trainable",
                "rms": _rms(floats(one.values)[:SAMPLED_VALUES]),
                "moved": _moved(one, first.get(one.name) or first.get(name_in_any_copy(one.name))),
            }


def _moved(tensor: TensorState, start: TensorState | None) -> float | None:
    if start is None or start.shape != tensor.shape:
        return None
    now, then = (floats(one.values)[:SAMPLED_VALUES] for one in (tensor, start))
    if tensor.dtype != start.dtype:  # a cast is no move
        with np.errstate(invalid="ignore"):
            now = np.where(np.abs(now - then) <= smallest_kept(then, tensor.dtype), then, now)
    return _rms(now, then)


def _described(tensor: Any) -> Fields:
    return vars(tensor) | {"size": math.prod(tensor.shape)}


def _rms(values: ArrayLike, start: ArrayLike = 0.0) -> float | None:
    with np.errstate(invalid="ignore", over="ignore"):
        changes = np.subtract(values, start, dtype=np.float64)
        return float(np.sqrt(np.mean(changes**2))) if changes.size else None
