"""Writes the state at the start of training, and around the update of each sampled step."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from trainwreck.recorder.loading import origins
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.ownership import weights_behind
from trainwreck.recorder.loop.settings import innermost
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import TrainedModel, local, weights_in
from trainwreck.recorder.process import libraries
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.cadence import is_sampled_or_next
from trainwreck.recorder.records.state import tensors
from trainwreck.recorder.records.state.modules import ModuleCalls, module_states
from trainwreck.recorder.records.state.tensors import Sample, described, readable, sampled_buffers
from trainwreck.recorder.tensors.measures import SKETCHED_VALUES, already_unscaled, spread_out
from trainwreck.run.measurements.fingerprints import MOST_SAMPLED_TENSORS, SAMPLED_VALUES
from trainwreck.run.records.state import OTHER_OPTIMIZER, Role, State, TensorState

MOST_TENSORS, MOST_AT_THE_START = 8192, 1024
FEW_TENSORS = 16  # of which more values are kept
WHOLE_STATES = 2  # steps, after which modules and frozen parameters are left out
_TIED = ("input-embedding", "output-embedding")


class StateObserver(Observer):
    part = "state"
    _start: State | None = None
    _first_parameters: list[weakref.ref[torch.Tensor]] | None = None
    _module_calls: ModuleCalls | None = None
    _finish: Callable[[], State] | None = None

    def begin(self) -> None:
        # Now, since a loop with no optimizer has changed its weights by the time that we notice a step.
        model = self.run.trained_model
        if model and not model.sharded and not self.run.steps_taken and not self.run.writer.rank:
            self._start = _at_the_start(model)

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        if self._module_calls and self.run.trained_model and (module := call.module()) is not None:
            self.run.guard("module-calls", self._module_calls.follow, self.run.trained_model, module)

    def after_forward(
        self, step_state: StepState, call: ForwardCall, outputs: Mapping[str, torch.Tensor]
    ) -> None:
        self.end()

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        self.end()
        if self._first_parameters is None:
            model = self.run.trained_model
            found = weights_behind(loss) if model and not model.sharded else []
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
        state = State(moment="step", nth_step=run.nth_step, sharded=model.sharded)
        if run.nth_step <= WHOLE_STATES:
            state = replace(
                state,
                modules=module_states(model, self._module_calls.ran if self._module_calls else {}),
                training=any(root.training for root in model.modules),
                vanished=sum(parameter() is None for parameter in self._first_parameters or ()),
                gradients_seen=bool(run.guard("module-calls", self._look_for_unreached, model, step_state)),
            )
        is_followed = (
            is_sampled_or_next(run.nth_step + 1, run.next_step + 1) or run.next_step in run.unfrozen_at
        )
        self._finish = _around_an_update(state, model, step_state, optimizer, is_followed)

    def _look_for_unreached(self, model: TrainedModel, step_state: StepState) -> bool:
        self._module_calls = None
        if step_state.engine is not None or "gradients" in self.run.guard.blind_spots:
            raise CannotSee("the weights' gradients cannot be read")
        reached = set(step_state.norms.names if step_state.norms else ())
        missed = {name: one for name, one in model.trainable() if name not in reached}
        for one in missed.values():  # as with an optimizer that steps inside the backward pass
            if one._post_accumulate_grad_hooks or one._backward_hooks or hasattr(one, "main_grad"):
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
        if self.run.next_step not in self.run.unfrozen_at:
            self.sleep_until_sampled(or_next=True)


@torch.no_grad()
def _at_the_start(model: TrainedModel) -> State:
    tags: dict[int, list[str]] = {}
    for tag, end in zip(_TIED, libraries.ask("tied_embeddings", model.model) or (), strict=False):
        tags.setdefault(id(end), []).append(tag)
    named = [(name, one) for name, one in model.named_parameters() if readable(one) is not None]
    followed = model.trainable(spread_out)
    kept = {*tags, *(id(one) for _, one in (*followed, *spread_out(named, MOST_AT_THE_START)))}
    chosen, buffers = [(name, one) for name, one in named if id(one) in kept], sampled_buffers(model)
    sums = [tensors.sum_of_bits(readable(one)) for _, one in chosen]
    # An evaluated model is compared with more values of the few parameters that each step samples.
    values = Sample([*chosen, *buffers]).packed() | Sample(followed).packed(SKETCHED_VALUES)
    rows: list[dict[str, Any]] = [
        described(name, one) | {"bits": int(bits.value.item()), "tags": tags.get(id(one))}
        for (name, one), bits in zip(chosen, sums, strict=True)
    ]
    rows += [described(name, one, "buffer") for name, one in buffers]
    found = [TensorState(**row, values=values.get(row["name"])) for row in rows]
    return State(moment="start", nth_step=1, tensors=found, complete=len(chosen) == len(named))


def _around_an_update(
    state: State,
    model: TrainedModel,
    step_state: StepState,
    optimizer: torch.optim.Optimizer,
    is_followed: bool,
) -> Callable[[], State]:
    """Call this just before the optimizer's step, and what it returns just after.

    Gradients and updated values are sampled only where the step `is_followed` by another that is sampled.
    """
    inner, trainable, buffers = innermost(optimizer), model.trainable(), sampled_buffers(model)
    rows = _parameters(model, step_state, inner, is_whole=state.nth_step <= WHOLE_STATES)
    rows += [described(name, one, "buffer") for name, one in buffers]
    readables = [(name, one) for name, one in trainable if optimizer and tensors.can_be_sampled(one)]
    sampled = spread_out(readables, MOST_SAMPLED_TENSORS)
    width = SKETCHED_VALUES if len(sampled) <= FEW_TENSORS else SAMPLED_VALUES
    followed = {name: weakref.ref(one) for name, one in sampled if is_followed}
    values = Sample([*sampled, *buffers])
    gradients = Sample((name, one.grad) for name, one in sampled if is_followed)
    scale = 1.0 if already_unscaled(step_state.scaler, optimizer) else step_state.scale or 1.0
    if inner is not None:
        everything = [*(one for _, one in trainable), *weights_in(inner)]
        state = replace(
            state,
            optimizer=f"{type(inner).__module__}.{type(inner).__name__}",
            groups=[_scalars(group) for group in inner.param_groups],
            cleared=is_followed and gradients.is_zero() and not any(map(_has_gradient, everything)),
        )

    def finish() -> State:
        after = Sample((name, parameter()) for name, parameter in followed.items()).packed(width)
        before, given = values.packed(width), gradients.packed(width, scale)
        kept = [(row["name"], row) for row in spread_out(rows, MOST_TENSORS)]
        found = [
            TensorState(**row, values=before.get(name), gradient=given.get(name), updated=after.get(name))
            for name, row in kept
        ]
        return replace(state, tensors=found, complete=len(found) == len(rows))

    return finish


def _parameters(
    model: TrainedModel, step_state: StepState, optimizer: torch.optim.Optimizer | None, is_whole: bool
) -> list[dict[str, Any]]:
    """The fields of a `TensorState` for each parameter of the model or of the optimizer, but for its values."""
    own = optimizer.param_groups if optimizer is not None else []
    others = (one for other in list(origins.stepped_optimizers) for one in weights_in(other))
    groups = dict.fromkeys(map(id, others), OTHER_OPTIMIZER)
    groups |= {id(one): index for index, group in enumerate(own) for one in group["params"]}
    norms = step_state.norms.norms if step_state.norms else {}
    found: dict[int, dict[str, Any]] = {}

    def add(name: str, one: torch.Tensor, role: Role | None = None) -> None:
        if id(one) not in found:
            found[id(one)] = described(name, one, role) | {
                "group": groups.get(id(one)),
                "norm": norms.get(name),
                "has_gradient": one.grad is not None or None,
                "tags": tensors.flags_of(one) if is_whole else None,
            }

    for name, one in model.trainable():
        add(name, one, "trainable")
    for name, one in model.named_parameters() if is_whole else ():
        add(name, one)
    if is_whole and not model.sharded:  # FSDP keeps lists
        for name, one in tensors.unregistered(model):
            add(name, one, "unregistered")
    for index, one in enumerate(one for group in own for one in group["params"]):
        add(f"optimizer parameter {index}", one, "foreign" if one.requires_grad else "frozen")
    return list(found.values())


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
