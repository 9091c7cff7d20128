"""Writes the calls of each sampled step in their order: backward, clip, step, zero and schedule."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim.lr_scheduler import LinearLR, LRScheduler, PolynomialLR

from trainwreck.recorder.loading import origins
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.process import places
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.tensors.measures import already_unscaled, gradient_norms, sketch, spread_out
from trainwreck.recorder.tensors.transfer import Fetched
from trainwreck.run.records.call import Call


def add_call(step_state: StepState, name: str, keep_text: bool, **details: object) -> None:
    """A detail may be Fetched, or a function, which is asked once the step has been read."""
    place = places.here(name, keep_text)
    file, line, source = (place.file, place.line, place.source) if place else (None, None, None)
    step_state.calls.append(Call(name=name, details=details, file=file, line=line, source=source))


class CallsObserver(Observer):
    part = "calls"

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        micro = step_state.micro_batches[-1]
        accumulates: object = None
        if any(call.name == "backward" for call in step_state.calls):
            # The loop sees a gradient that is set to None. One that is zeroed in place shows only in its values.
            accumulates = self._has_gradients(step_state) if micro.index else False
        add_call(
            step_state,
            "backward",
            self.run.options.text,
            batch=calls[-1].draws_before if calls else 0,  # how many the DataLoaders had delivered
            loss=lambda: micro.loss,
            accumulates=accumulates,
        )

    def _has_gradients(self, step_state: StepState) -> Callable[[], bool] | None:
        model = self.run.trained_model
        if model is None or model.sharded or step_state.engine is not None:
            return None
        gradients = [one.grad for _, one in model.trainable() if one.grad is not None]
        if not (dense := [one for one in gradients if one.numel() and not one.is_sparse]):
            return None
        sample = sketch(spread_out(dense))
        return lambda: bool(sample.value.any())

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        model, scaler = self.run.trained_model, step_state.scaler
        is_unscaled = already_unscaled(scaler, optimizer)
        own = set(map(type, self.run.trained_modules))
        behind = [type(call.model) for one in step_state.micro_batches for call in one.calls]
        given = gradient_norms(model, None) if scaler is not None and model and not is_unscaled else None
        add_call(
            step_state,
            "step",
            self.run.options.text,
            has_optimizer=optimizer is not None,
            optimizers=len(origins.stepped_optimizers),  # that have stepped in this process
            passes=step_state.backward_passes,
            forward_calls=len(behind),  # that the losses were computed from
            # Of the model or a copy, as for a rollout, a bootstrapped target or an evaluation.
            other_calls=sum(step_state.called[kind] - behind.count(kind) for kind in own),
            lr=step_state.learning_rate,
            norm=step_state.norms and step_state.norms.total,
            scale=None if scaler is None else step_state.scale,
            by_the_scaler=step_state.scaler_stepped or is_unscaled,
            given_norm=given and given.total,
            **_schedule_of(optimizer),
        )

    def after_update(self, step_state: StepState) -> None:
        while step_state.calls:
            call = step_state.calls.popleft()
            self.run.note(replace(call, details={name: _read(value) for name, value in call.details.items()}))
        self.sleep_until_sampled(or_next=True)


def _read(value: object) -> object:
    return float(value) if isinstance(value, Fetched) else value() if callable(value) else value


def _schedule_of(optimizer: torch.optim.Optimizer | None) -> dict[str, object]:
    """Where its learning-rate scheduler stands, and how long that was made."""
    scheduler: Any = origins.scheduler_of(optimizer) if optimizer is not None else None
    position, groups = getattr(scheduler, "last_epoch", None), getattr(optimizer, "param_groups", ())
    lengths = {name: getattr(scheduler, name, None) for name in ("T_max", "total_steps")}
    decays_linearly = isinstance(scheduler, LinearLR) and scheduler.end_factor < scheduler.start_factor
    if decays_linearly or isinstance(scheduler, PolynomialLR):
        lengths["total_iters"] = scheduler.total_iters
    lengths["num_training_steps"] = _given_to_the_rule(scheduler, "num_training_steps")
    argument = next((name for name, one in lengths.items() if isinstance(one, int | float) and one > 0), None)
    return {
        "scheduler": None if scheduler is None else id(scheduler) % 2**31,
        "position": position if isinstance(position, int) else None,
        "peak_rate": max((float(one["initial_lr"]) for one in groups if "initial_lr" in one), default=None),
        "warmup": _given_to_the_rule(scheduler, "num_warmup_steps"),
        "length": lengths.get(argument or ""),
        "argument": argument,
    }


def _given_to_the_rule(scheduler: LRScheduler | None, name: str) -> int | float | None:
    """By one of transformers' or diffusers' functions that build a `LambdaLR`."""
    rule, given = next(iter(getattr(scheduler, "lr_lambdas", ())), None), None
    if isinstance(rule, functools.partial):
        given = rule.keywords.get(name)
    elif inspect.isfunction(rule):
        given = inspect.getclosurevars(rule).nonlocals.get(name)
    return given if isinstance(given, int | float) else None
