"""Compares the model's state with its earlier ones: what trains, what gets a gradient, and what has moved."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainwreck.run import format
from trainwreck.run.derive.updates import decay_since, floats, rows_of, tally, update_between
from trainwreck.run.measurements.evaluation import EvaluatedWeights
from trainwreck.run.measurements.fingerprints import (
    SAMPLED_VALUES,
    StartingTensor,
    StartingWeights,
    TensorPrints,
)
from trainwreck.run.measurements.model import AdapterCalls, Declarations, Mode, MovedBuffers, Ties
from trainwreck.run.measurements.update import GradientReach
from trainwreck.run.model import Floats
from trainwreck.run.records.base import NAMES_KEPT, Event
from trainwreck.run.records.state import State, TensorState

STARTING_VALUES = 8
STALE_SHARE = 0.05
_EMBEDDINGS = ("input-embedding", "output-embedding")
_REACH = {"with-gradients": "detached", "no_grad": "no_grad", "checkpoint": "checkpoint"}


class States:
    def __init__(self) -> None:
        self._start: dict[str, str | None] = {}  # the values of each tensor
        self._first: State | None = None
        self._previous: State | None = None
        self._reach_is_known = False
        self._unfrozen: set[str] = set()  # parameters that began to train after the first step

    def take(self, state: State) -> Iterator[Event]:
        if state.moment == "start":
            self._start = {tensor.name: tensor.values for tensor in state.tensors}
            yield from _at_the_start(state)
        elif state.moment == "evaluation":
            yield from self._evaluated(state)
        elif state.moment == "mode":
            yield from _mode(state, state.step)
        elif state.moment == "step":
            yield from self._at_a_step(state)

    def _at_a_step(self, state: State) -> Iterator[Event]:
        first = self._first = self._first or state
        previous, self._previous = self._previous, state
        if not state.rank:
            yield from _prints(state)
        yield from self._moved_buffers(state, is_shared=False)
        if state.nth_step == 2:
            yield from _mode(state, first.step)
            yield from [_declarations(state)] if state.optimizer else ()
        if state.nth_step <= 2 and state.gradients_seen and not self._reach_is_known:
            unreached = [one for one in state.tensors if one.role == "trainable" and one.norm is None]
            if not unreached or (state.nth_step == 2 and not state.sharded):
                self._reach_is_known = True
                yield from _reach(state, unreached)
        if state.optimizer and previous and previous.step == state.step - 1:
            yield from update_between(previous, state)
        yield from decay_since(first, state)

    def _moved_buffers(self, state: State, is_shared: bool) -> Iterator[Event]:
        """Of batch norm layers whose own parameters are frozen, or else all those of their parent."""
        first = self._first or state
        roles = {_owner(one.name): one.role for one in first.tensors if one.role != "buffer"}
        norms = [one for one in first.modules if one.role == "batch-norm"]
        frozen = {one.name for one in norms if roles.get(one.name) == "frozen" or not one.beside_trainable}
        self._unfrozen |= _trainable(state) - _trainable(first) if state.moment == "step" else set()
        frozen = {name for name in frozen if not any(_within(one, _owner(name)) for one in self._unfrozen)}
        buffers = [one for one in state.tensors if one.role == "buffer" and _owner(one.name) in frozen]
        if buffers:
            moved = [one.name for one in buffers if self._has_moved(one.name, one.values)]
            yield MovedBuffers(
                sampled=len(buffers), moved=len(moved), names=moved[:NAMES_KEPT], is_shared=is_shared
            )

    def _has_moved(self, name: str, values: str | None) -> bool:
        start = self._start.get(name)
        return start is not None and values is not None and not np.array_equal(_few(start), _few(values))

    def _share_of_the_way(self, tensor: TensorState) -> float:
        """From the start, which was sampled after the first forward pass, to the trained model's values."""
        start, trained, now = map(_few, (self._start[tensor.name], tensor.trained, tensor.values))
        return float((now - start) @ (trained - start) / np.square(trained - start).sum())

    def _evaluated(self, state: State) -> Iterator[Event]:
        """Each tensor counts alike, whatever its scale."""
        known = [one for one in state.tensors if self._start.get(one.name)]
        rows = [(self._start[one.name], one.trained, one.values) for one in known if one.role != "buffer"]
        if not rows:
            yield from self._moved_buffers(state, is_shared=True)
        if not rows or len({len(one or "") for row in rows for one in row}) > 1:
            return
        start, trained, now = map(rows_of, zip(*rows, strict=True))
        with np.errstate(all="ignore"):
            way, moved = trained - start, now - start
            squares = np.square(way).sum(1)
            from_start = np.sqrt(np.square(moved).sum(1) / squares)[squares > 0]
            along = ((moved * way).sum(1) / squares)[squares > 0]
        if len(along) and np.isfinite(from_start).all():
            buffers = [
                one for one in known if one.role == "buffer" and self._has_moved(one.name, one.trained)
            ]
            stale = [one.name for one in buffers if self._share_of_the_way(one) <= STALE_SHARE]
            are_in_use = not state.training  # in which batch norm takes the batch's own statistics
            yield EvaluatedWeights(
                from_start=float(np.median(from_start)),
                along=float(np.median(along)),
                is_a_copy=state.is_a_copy,
                stale_buffers=stale[:NAMES_KEPT] if are_in_use and len(stale) == len(buffers) else [],
            )


def _few(packed: str | None) -> Floats:
    return floats(packed)[:SAMPLED_VALUES]


def _trainable(state: State) -> set[str]:
    return {one.name for one in state.tensors if one.role == "trainable"}


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _at_the_start(state: State) -> Iterator[Event]:
    tensors = {
        one.name: StartingTensor(
            shape=one.shape,
            dtype=one.dtype,
            bits=one.bits,
            values=[float(f"{value:.9g}") for value in floats(one.values)[:STARTING_VALUES]],
            trainable=one.role == "trainable",
        )
        for one in state.tensors
        if one.role != "buffer" and one.bits is not None
    }
    yield StartingWeights(tensors=tensors, complete=state.complete)
    ends = [one for tag in _EMBEDDINGS for one in state.tensors if tag in (one.tags or ())]
    if len(ends) == len(_EMBEDDINGS):
        first, second = ends
        are_copies = first is not second and (first.shape, first.values) == (second.shape, second.values)
        is_split = are_copies and "trainable" in (first.role, second.role)
        yield Ties(split=[first.name, second.name] if is_split else [])


def _prints(state: State) -> Iterator[Event]:
    tensors = [one for one in state.tensors if one.role == "trainable" and one.updated]

    def packed(name: str) -> str:
        return format.pack(rows_of([getattr(one, name) for one in tensors], SAMPLED_VALUES).astype("<f4"))

    if tensors:
        yield TensorPrints(
            names=[one.name for one in tensors],
            norms=[one.norm for one in tensors],
            gradients=packed("gradient"),
            before=packed("values"),
            after=packed("updated"),
        )


def _mode(state: State, step: int) -> Iterator[Event]:
    """A frozen part is often kept in eval mode, and does not count."""
    layers = [one for one in state.modules if one.role in ("dropout", "batch-norm") and one.beside_trainable]
    if layers:
        norms, active = sum(one.role == "batch-norm" for one in layers), sum(one.training for one in layers)
        yield Mode(
            step=step,
            dropouts=len(layers) - norms,
            batch_norms=norms,
            active=active,
            model_is_training=state.training,
        )


def _within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")


def _declarations(state: State) -> Declarations:
    parameters = [one for one in state.tensors if one.role in ("trainable", "frozen")]
    owners: list[Any] = [*state.modules, *parameters]
    flags = []
    for owner in (one for one in owners if one.tags):
        # A class may keep an argument of this name, and act on it itself.
        own = [one for one in parameters if _within(one.name, owner.name)]
        is_updated = any(one.group is not None and one.has_gradient for one in own)
        if is_updated and all(one.role == "trainable" for one in own):
            flags += [f"{owner.name}.{tag}".lstrip(".") for tag in owner.tags]
    unheld = [one for one in state.tensors if one.role == "unregistered" and one.group is None]
    hidden = list(dict.fromkeys(one.name for one in unheld if one.has_gradient))
    return Declarations(
        idle_flags=flags[:NAMES_KEPT], unregistered=hidden[:NAMES_KEPT], temporary=state.vanished
    )


def _reach(state: State, unreached: list[TensorState]) -> Iterator[Event]:
    modules = {one.name: one for one in state.modules}
    by_how = defaultdict(list)
    for tensor in unreached:
        if (module := modules.get(_owner(tensor.name))) and module.ran:
            by_how[_REACH[module.ran]].append(tensor)
    trainable = [one for one in state.tensors if one.role == "trainable"]
    found: dict[str, Any] = {how: tally(tensors) for how, tensors in by_how.items()}
    yield GradientReach(trainable=tally(trainable), **found)

    if layers := [one for one in state.modules if one.role == "adapter"]:
        uncalled = [one.name for one in layers if not one.ran]
        idle = [name for name in uncalled if any(_within(one.name, name) for one in unreached)]
        names = [name for name in idle if _owner(name) in modules and modules[_owner(name)].ran]
        holder = modules[_owner(names[0])].class_name if names else None
        yield AdapterCalls(layers=len(layers), bypassed=len(names), names=names[:NAMES_KEPT], holder=holder)
