"""Writes the state at the start of training, and around the update of each sampled step."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trainwreck.recorder.loading import origins
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.ownership import weights_behind
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.settings import innermost
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import TrainedModel, is_compiled, local, unwrap, weights_in
from trainwreck.recorder.process import libraries
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.cadence import is_sampled
from trainwreck.recorder.records.state import tensors
from trainwreck.recorder.records.state.modules import ModuleCalls, module_states
from trainwreck.recorder.records.state.tensors import Sample, can_be_sampled, described, readable
from trainwreck.recorder.tensors.measures import SKETCHED_VALUES, already_unscaled, spread_out
from trainwreck.run.measurements.fingerprints import MOST_SAMPLED_TENSORS
from trainwreck.run.records.state import OTHER_OPTIMIZER, State, TensorState

MOST_TENSORS, MOST_AT_THE_START = 8192, 1024
SAMPLED_BUFFERS = 16
WHOLE_STATES = 2  # steps, after which modules and frozen parameters are left out
Named = list[tuple[str, Any]]


def sampled_buffers(model: TrainedModel) -> Named:
    return spread_out(
        [(name, one) for name, one in model.named_buffers() if can_be_sampled(one)], SAMPLED_BUFFERS
    )


class StateObserver(Observer):
    part = "state"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._start: State | None = None
        self._first_parameters: list[weakref.ref[torch.Tensor]] | None = None
        self._module_calls: ModuleCalls | None = None
        self._finish: Callable[[], State] | None = None

    def begin(self) -> None:
        # Now, since a loop with no optimizer has changed its weights by the time that we notice a step.
        model = self.run.trained_model
        if model and not model.sharded and not self.run.steps_taken and not self.run.writer.rank:
            self._start = _at_the_start(model)

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        if self._module_calls and self.run.trained_model and (module := call.module()) is not None:
            self.run.guard("module-calls", self._follow, self._module_calls, self.run.trained_model, module)

    def _follow(self, calls: ModuleCalls, model: TrainedModel, called: torch.nn.Module) -> None:
        if any(map(is_compiled, (called, *model.modules))):
            raise CannotSee(
                "some weights got no gradient, and the modules of a compiled model cannot be followed"
            )
        calls.follow(model, unwrap(called)[0])

    def after_forward(
        self, step_state: StepState, call: ForwardCall, outputs: Mapping[str, torch.Tensor]
    ) -> None:
        self.end()

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        self.end()
        if self._first_parameters is None:
            found = (
                weights_behind(loss) if self.run.trained_model and not self.run.trained_model.sharded else []
            )
            self._first_parameters = [weakref.ref(one) for one in found if type(one) is torch.nn.Parameter]

    def end(self) -> None:
        if self._module_calls:
            self._module_calls.stop()

    @torch.no_grad()
    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        self.end()
        run, model = self.run, self.run.trained_model
        if model is None:
            return
        if step_state.engine is not None:
            why = f"{step_state.engine.name}'s optimizer holds flat partitions, and not the model's weights"
            run.guard.give_up("update", CannotSee(why))
            optimizer = None
        if not run.steps_taken and not run.writer.rank:
            # Between its forward and backward pass, FSDP shows whole weights in place of its shards.
            run.note(_at_the_start(model) if model.sharded and optimizer else self._start)
            self._start = None
            if model.sharded and run.settings.get("vocab_size"):
                run.guard.give_up("ties", CannotSee("the embeddings are sharded"))
        fields: dict[str, Any] = {"nth_step": run.nth_step, "sharded": model.sharded}
        if run.nth_step <= WHOLE_STATES:
            fields |= {
                "modules": module_states(model, self._module_calls.ran if self._module_calls else {}),
                "training": any(root.training for root in model.modules),
                "vanished": sum(parameter() is None for parameter in self._first_parameters or ()),
                "gradients_seen": bool(
                    run.guard("module-calls", self._look_for_unreached, model, step_state)
                ),
            }
        is_followed = is_sampled(run.nth_step + 1, run.next_step + 1) or run.nth_step <= WHOLE_STATES
        self._finish = _around_an_update(model, step_state, optimizer, fields, with_gradients=is_followed)

    def _look_for_unreached(self, model: TrainedModel, step_state: StepState) -> bool:
        self._module_calls = None
        if step_state.engine is not None or "gradients" in self.run.guard.blind_spots:
            raise CannotSee("the weights' gradients cannot be read")
        reached = set(step_state.norms.names if step_state.norms else ())
        missed = {name: one for name, one in model.trainable() if name not in reached}
        # As with an optimizer that steps inside the backward pass.
        if any(
            one._post_accumulate_grad_hooks or one._backward_hooks or hasattr(one, "main_grad")
            for one in missed.values()
        ):
            raise CannotSee("hooks take the gradients during the backward pass")
        if missed and model.sharded:
            raise CannotSee(
                "some weights got no gradient, and the modules of a sharded model are not followed"
            )
        if missed and self.run.nth_step == 1:
            self._module_calls = ModuleCalls(missed)
        return True

    def after_update(self, step_state: StepState) -> None:
        finish, self._finish = self._finish, None
        self.run.note(finish() if finish else None)
        self.sleep_until_sampled()


@torch.no_grad()
def _at_the_start(model: TrainedModel) -> State:
    ends = libraries.ask("tied_embeddings", model.model) or ()
    tags = {
        id(end): [
            tag for tag, one in zip(("input-embedding", "output-embedding"), ends, strict=True) if one is end
        ]
        for end in ends
    }
    named = [(name, one) for name, one in model.named_parameters() if readable(one) is not None]
    kept = {
        id(one) for _, one in (*spread_out(named, MOST_AT_THE_START), *spread_out(model.trainable()))
    } | tags.keys()
    chosen, buffers = [(name, one) for name, one in named if id(one) in kept], sampled_buffers(model)
    bits = [tensors.sum_of_bits(plain) for _, one in chosen if (plain := readable(one)) is not None]
    values = Sample([one if can_be_sampled(one) else None for _, one in (*chosen, *buffers)]).packed()
    # An evaluated model is compared with more values of the few parameters that each step samples.
    followed = [one for _, one in spread_out(model.trainable()) if can_be_sampled(one)]
    wide = dict(zip(map(id, followed), Sample(followed, SKETCHED_VALUES).packed(), strict=True))
    values = [wide.get(id(one), own) for (_, one), own in zip((*chosen, *buffers), values, strict=True)]
    rows: list[dict[str, Any]] = [
        described(*pair) | {"bits": int(own.value.item()), "tags": tags.get(id(pair[1]))}
        for pair, own in zip(chosen, bits, strict=True)
    ]
    rows += [described(name, one, "buffer") for name, one in buffers]
    found = [TensorState(**row, values=own) for row, own in zip(rows, values, strict=True)]
    return State(moment="start", nth_step=1, tensors=found, complete=len(chosen) == len(named))


def _around_an_update(
    model: TrainedModel,
    step_state: StepState,
    optimizer: torch.optim.Optimizer,
    fields: dict[str, Any],
    with_gradients: bool,
) -> Callable[[], State]:
    """Call this just before the optimizer's step, and what it returns just after."""
    inner, trainable = innermost(optimizer), model.trainable()
    rows = _rows(model, step_state, inner, is_whole=fields["nth_step"] <= WHOLE_STATES)
    parameters = (
        spread_out([one for _, one in trainable if can_be_sampled(one)], MOST_SAMPLED_TENSORS)
        if optimizer
        else []
    )
    buffers, width = sampled_buffers(model), tensors.width_for(len(parameters))
    rows |= {id(one): described(name, one, "buffer") for name, one in buffers}
    sampled = [*parameters, *(one for _, one in buffers)]
    keys, references = list(map(id, sampled)), list(map(weakref.ref, parameters))
    values, gradients = (
        Sample(sampled, width),
        Sample([one.grad if with_gradients else None for one in parameters], width),
    )
    scale = 1.0 if already_unscaled(step_state.scaler, optimizer) else step_state.scale or 1.0
    if inner is not None:
        kind, everything = type(inner), [*(one for _, one in trainable), *weights_in(inner)]
        fields |= {
            "optimizer": f"{kind.__module__}.{kind.__name__}",
            "groups": [_scalars(group) for group in inner.param_groups],
            "cleared": with_gradients and gradients.is_zero() and not any(map(_has_gradient, everything)),
        }

    def finish() -> State:
        updated = Sample([one() if with_gradients else None for one in references], width)
        for name, packed in (
            ("values", values.packed()),
            ("gradient", gradients.packed(scale)),
            ("updated", updated.packed()),
        ):
            for key, one in zip(keys, packed, strict=False):
                rows[key][name] = one
        found = [TensorState(**row) for row in rows.values()]
        return State(
            moment="step",
            tensors=spread_out(found, MOST_TENSORS),
            complete=len(found) <= MOST_TENSORS,
            **fields,
        )

    return finish


def _rows(
    model: TrainedModel, step_state: StepState, optimizer: torch.optim.Optimizer | None, is_whole: bool
) -> dict[int, dict[str, Any]]:
    """The fields of each parameter's `TensorState`, by its id."""
    groups = {
        id(one): OTHER_OPTIMIZER for other in list(origins.stepped_optimizers) for one in weights_in(other)
    }
    own = optimizer.param_groups if optimizer is not None else []
    groups |= {id(one): index for index, group in enumerate(own) for one in group["params"]}
    measured = step_state.norms
    norms = measured.norms if measured else {}
    found: dict[int, tuple[str, Any, Any]] = {
        id(one): (name, one, "trainable") for name, one in model.trainable()
    }
    for name, one in model.named_parameters() if is_whole else ():
        found.setdefault(id(one), (name, one, "frozen" if not one.requires_grad else "trainable"))
    for name, one in (
        tensors.unregistered(model) if is_whole and not model.sharded else ()
    ):  # FSDP keeps lists
        found.setdefault(id(one), (name, one, "unregistered"))
    for index, one in enumerate(one for group in own for one in group["params"]):
        found.setdefault(
            id(one), (f"optimizer parameter {index}", one, "foreign" if one.requires_grad else "frozen")
        )
    return {
        key: described(name, one, role)
        | {"group": groups.get(key), "norm": norms.get(name), "has_gradient": one.grad is not None or None}
        | ({"tags": tensors.flags_of(one)} if is_whole else {})
        for key, (name, one, role) in found.items()
    }


def _scalars(group: Mapping[str, Any]) -> dict[str, float]:
    values = dict(group) | dict(zip(("beta1", "beta2"), group.get("betas") or (), strict=False))
    return {
        name: float(value)
        for name, value in values.items()
        if isinstance(name, str)
        and (isinstance(value, int | float) or (name.endswith("lr") and torch.is_tensor(value)))
    }


def _has_gradient(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad
    return gradient is not None and (gradient.is_sparse or bool(local(gradient).count_nonzero()))
