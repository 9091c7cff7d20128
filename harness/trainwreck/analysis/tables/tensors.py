"""The rows of `tensors`, from the few values that a recording keeps of each."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trainwreck.analysis.tables.values import Fields
from trainwreck.run.derive.updates import floats
from trainwreck.run.measurements.fingerprints import SAMPLED_VALUES, StartingWeights, TensorPrints
from trainwreck.run.model import Run
from trainwreck.run.records.state import State
from trainwreck.run.redaction import HIDDEN


def tensor_rows(run: Run) -> Iterator[Fields]:
    for saved in run.saved.tensors if run.saved else ():
        yield _described(saved) | {"phase": "save"}
    start = {name: one for event in run.events_of(StartingWeights) for name, one in event.tensors.items()}
    for name, one in start.items():
        yield _described(one) | {"phase": "start", "step": 0, "name": name, "rms": _rms(one.values)}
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
    """Frozen parameters and buffers at a step, and whatever an evaluation used."""
    first: dict[str, Any] = {}
    for state in run.events_of(State):
        for one in state.tensors:
            if one.values in (None, HIDDEN):
                continue
            values, trainable = floats(one.values)[:SAMPLED_VALUES], one.role == "trainable"
            start = first.setdefault(one.name, values)
            if state.moment == "evaluation" or (state.moment == "step" and not trainable):
                row = _described(one) | {"phase": "step" if state.moment == "step" else "eval"}
                row |= {"step": state.step, "trainable": trainable}
                yield row | {"rms": _rms(values), "moved": _rms(values, start)}


def _described(tensor: Any) -> Fields:
    return vars(tensor) | {"size": math.prod(tensor.shape)}


def _rms(values: ArrayLike, start: ArrayLike = 0.0) -> float | None:
    with np.errstate(invalid="ignore", over="ignore"):
        changes = np.subtract(values, start, dtype=np.float64)
        return float(np.sqrt(np.mean(changes**2))) if changes.size else None
