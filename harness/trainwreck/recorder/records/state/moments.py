"""Writes the state of any model as it is loaded, resumed, merged or saved: the trained one, or a copy."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import torch

from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.runs import Runs
from trainwreck.recorder.loop.trained_model import is_sharded, plain_name, unwrap
from trainwreck.recorder.process import places
from trainwreck.recorder.records.state.tensors import Sample, can_be_sampled, described
from trainwreck.recorder.store.writer import place_in_job
from trainwreck.run.measurements.fingerprints import MOST_SAMPLED_TENSORS
from trainwreck.run.records.state import Role, State, TensorState, name_in_any_copy

Moment = Literal["load", "resume", "merge", "save"]
Weights: TypeAlias = torch.nn.Module | Mapping[str, torch.Tensor]  # a model, or its state dict
_PLAIN = (torch.Tensor, torch.nn.Parameter)
FIRST_CALLS = 16


def note_the_state(runs: Runs, moment: Moment, weights: Weights) -> None:
    if runs.is_worth_a_record(moment, FIRST_CALLS):
        state = runs.guard("moments", state_of, moment, weights, runs.last_trained())
        if state is not None:
            runs.note(state)


@torch.no_grad()
def state_of(moment: Moment, weights: Weights, run: RunState | None) -> State | None:
    named = _named(weights)
    if place_in_job()[0] or any(is_sharded(tensor) for _, tensor, _ in named):
        return None
    floats = {plain_name(name): (tensor, role) for name, tensor, role in named if can_be_sampled(tensor)}
    chosen = _chosen(floats, run.trained_model.trainable_names if run and run.trained_model else [])
    values = Sample((name, tensor) for name, (tensor, _) in floats.items() if name in chosen).packed()
    tensors = [TensorState(**described(name, *floats[name]), values=values[name]) for name in values]
    place = places.here(moment, keep_text=False)
    complete, line = len(tensors) == len(named), place.line if place else None
    return (
        State(moment=moment, nth_step=0, tensors=tensors, complete=complete, line=line) if tensors else None
    )


def _chosen(names: Iterable[str], trainable: list[str]) -> set[str]:
    """Half are of those that the run trains. It goes by the name, so that a model and its copies get the same."""
    own, common = set(map(name_in_any_copy, trainable)), {name: name_in_any_copy(name) for name in names}
    shuffled = sorted(common, key=lambda name: zlib.crc32(common[name].encode()))
    trained = [name for name in shuffled if common[name] in own][: MOST_SAMPLED_TENSORS // 2]
    return set(list(dict.fromkeys([*trained, *shuffled]))[:MOST_SAMPLED_TENSORS])


def _named(weights: Weights) -> list[tuple[str, torch.Tensor, Role | None]]:
    if isinstance(weights, Mapping):
        return [(name, one, "stored") for name, one in weights.items() if type(one) in _PLAIN]
    model = unwrap(weights)[0]
    roles: dict[Role | None, Any] = {None: model.named_parameters(), "buffer": model.named_buffers()}
    return [(name, one, role) for role, named in roles.items() for name, one in named]
