"""Hears state dicts being taken, read from a checkpoint, and loaded into a model or an optimizer."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from trainwreck.recorder.loading import origins
from trainwreck.recorder.loading.loads import compare_names, filled_since
from trainwreck.recorder.loading.reporting import may_compare_values, note_load
from trainwreck.recorder.loading.restored import compare_values
from trainwreck.recorder.loop.trained_model import weights_in
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.state.moments import note_the_state
from trainwreck.recorder.tensors.corners import Corners, corners_by_name, corners_of
from trainwreck.run.measurements.model import StateLoaded

_taken_after = weakref.WeakKeyDictionary[torch.nn.Module, int]()  # steps, by model
# The first tensor of each state dict in the latest file that also held an optimizer -> that optimizer's peak rate.
_saved_with_optimizer: dict[tuple[Any, ...], float] = {}
# The first moment of each optimizer in that file -> the weights in it.
_weights_beside: dict[Corners, dict[str, Corners]] = {}


def taken(recorder: Recorder, call: Arguments) -> None:
    if "destination" not in call.kwargs and recorder.is_free():  # or else it is a part of its parent's
        _taken_after[call.args[0]] = _steps(recorder)


def loaded(recorder: Recorder, call: Arguments) -> Listening:
    if not recorder.is_free():
        return
    model, offered = call.args[0], call["state_dict"]
    # Before the load, which may make the model take over the very tensors.
    overlap = _overlap(recorder, model, offered, call["assign"]) if recorder.runs.last_trained() else None
    result = yield
    if overlap:
        recorder.runs.note_if_new(overlap, (bool(overlap.conflicting), bool(overlap.aliased_steps)))
    if _saved_with_optimizer and (mark := _mark(offered)) in _saved_with_optimizer:
        source = origins.origin_of(model)
        source.optimizer_rate, source.trained = _saved_with_optimizer[mark], False
    missing = set(result.missing_keys)
    if origin := origins.origins.get(model):
        origin.fresh &= missing
        if origin.trainer_loads:
            return
    load = compare_names("state_dict", missing, result.unexpected_keys, offered=len(offered))
    if missing and result.unexpected_keys and may_compare_values(recorder, "state_dict"):
        # What torch copied by name is as the module's own hooks want it.
        passed_over = corners_by_name({key: offered.get(key) for key in result.unexpected_keys})
        load = compare_values(load, model, passed_over, lambda name, _: name in missing)
    note_load(recorder, model, load, load.misnamed > 0)
    for later in filled_since():
        recorder.runs.note(later)


def _overlap(recorder: Recorder, model: torch.nn.Module, offered: Any, assign: bool) -> StateLoaded | None:
    """A load cannot do what it seems to if it gives one weight two values, or each weight its own storage."""
    if not isinstance(offered, Mapping) or len(offered) < 2:
        return None
    named = model.named_parameters(remove_duplicate=False)
    weights = {name: weight for name, weight in named if _is_plain(weight) and _is_plain(offered.get(name))}
    aliases = defaultdict(list)
    for name, weight in weights.items():
        aliases[id(weight)].append(name)
    conflicts = (
        names for names in aliases.values() if any(_differ(offered[names[0]], offered[one]) for one in names)
    )
    is_itself = all(offered[name].data_ptr() == weight.data_ptr() for name, weight in weights.items())
    trains = any(weight.requires_grad for weight in weights.values())
    steps = _steps(recorder) - _taken_after[model] if is_itself and trains and model in _taken_after else 0
    conflicting = [] if assign else next(conflicts, [])
    return StateLoaded(conflicting=conflicting, aliased_steps=steps) if weights else None


def _steps(recorder: Recorder) -> int:
    return sum(run_recorder.run.steps_taken for run_recorder in recorder.runs.all)


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not tensor.is_meta and tensor.numel() > 0


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.data_ptr() == second.data_ptr() or (first.dtype, first.device) != (second.dtype, second.device):
        return False
    return not torch.equal(first, second)


def file_saved(recorder: Recorder, call: Arguments) -> Listening:
    """Only what `state_dict()` returned, which has `_metadata`. The keys of any other dict may be the user's text."""
    saved = call["obj"]
    if isinstance(saved, dict) and recorder.runs.last_trained():
        parts = [part for part in (saved, *saved.values()) if isinstance(part, OrderedDict)]
        yield
        for state_dict in [part for part in parts if hasattr(part, "_metadata")][:1]:
            note_the_state(recorder.runs, "save", state_dict)


def file_loaded(_: Recorder, call: Arguments) -> Listening:
    """Data sets call this for every sample, from any thread."""
    checkpoint = yield
    if not isinstance(checkpoint, dict):
        return
    parts = [part for part in checkpoint.values() if isinstance(part, dict)]
    if optimizers := [part for part in parts if "param_groups" in part and part.get("state")]:
        rate = origins.peak_rate(optimizers[0]["param_groups"])
        _saved_with_optimizer.clear()
        _saved_with_optimizer.update((mark, rate) for mark in map(_mark, parts) if mark)
        weights = {
            f"{number}:{name}": corners  # a model and its moving average have the same names
            for number, part in enumerate([checkpoint, *parts])
            for name, corners in corners_by_name(part).items()
        }
        moments = (_first_moment(part["state"]) for part in optimizers)
        _weights_beside.clear()
        _weights_beside.update((moment, weights) for moment in moments if moment)


def _first_moment(state: Any) -> Corners | None:
    """Knows an optimizer's state again once it has been loaded."""
    first = next(iter(state.values()), None) if isinstance(state, dict) else None
    return next(filter(None, map(corners_of, first.values())), None) if isinstance(first, dict) else None


def _mark(state: Mapping[str, Any]) -> tuple[Any, ...]:
    """Knows the weights again after their keys were renamed, and holds no reference to them."""
    first: Any = next(iter(state.values()), None)
    return (id(first), first.data_ptr(), first.shape) if type(first) is torch.Tensor else ()


def optimizer_restored(_: Recorder, call: Arguments) -> Listening:
    yield
    optimizer = call.args[0]
    if optimizer.state:  # accelerate reloads an empty state, to move it to the device
        origins.replayed_steps[optimizer] = 0
        moment = _first_moment(optimizer.state) if _weights_beside else None
        if known := next((one for one in _weights_beside if moment and one.equals(moment)), None):
            own = {id(weight): corners_of(weight) for weight in weights_in(optimizer)}
            origins.saved_beside[optimizer] = _weights_beside.pop(known), own
        origins.restored_rates[optimizer] = max(float(one.get("lr") or 0) for one in optimizer.param_groups)
