"""Where the user's own code enters a run: the lines that make it and step it, and the methods that it replaces."""

import functools
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.process import places
from trainwreck.recorder.records.base import Observer
from trainwreck.run.measurements.agreement import ReplacedMethods, Replacement
from trainwreck.run.measurements.context import Place

MAX_REPLACEMENTS = 16
# These replace each other's methods as part of their ordinary work.
_OWNERS = {"torch", "transformers", "peft", "trl", "accelerate", "diffusers", "timm", "sentence_transformers"}
_ORDINARY = {
    *_OWNERS,
    *sys.stdlib_module_names,
    *("trainwreck", "deepspeed", "bitsandbytes", "huggingface_hub", "kernels", "typing_extensions"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "torchvision", "wandb"),
}


class PlacesObserver(Observer):
    """Writes the places that made the run, and those that take its first step."""

    part = "places"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._in_the_loop: dict[str, Place] = {}

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        self._keep(places.here("forward", self.run.options.text))

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        self._keep(places.here("backward", self.run.options.text))
        self._keep(places.where_the_loss_is_made(self.run.options.text))

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        self._keep(places.here("step", self.run.options.text))
        draws = [call.draw for micro in step_state.micro_batches for call in micro.calls if call.draw]
        self._write(optimizer, *(draw.sampler for draw in draws))
        self.sleep_until()

    def end(self) -> None:
        if not self.run.steps_taken:
            self._write()

    def _keep(self, place: Place | None) -> None:
        if place is not None:
            self._in_the_loop.setdefault(place.role, place)

    def _write(self, *things: object) -> None:
        made = self.run.places.behind([*things, *self.run.trained_submodules()])
        called = self.run.driver.places(self.run.options.text)
        for place in (*made, *self._in_the_loop.values(), *called, *places.config_files()):
            self.run.note(place)


class ReplacementsObserver(Observer):
    """Writes `ReplacedMethods` at the first step, for the model, the optimizer and the trainer."""

    part = "replaced-methods"

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        self.sleep_until()
        things = [*self.run.trained_submodules(), optimizer, getattr(self.run.driver, "trainer", None)]
        kinds = dict.fromkeys(base for kind in dict.fromkeys(map(type, things)) for base in kind.__mro__)
        classes = [kind for kind in kinds if _package(kind.__module__) in _OWNERS]
        found = [one for kind in classes for one in self._replaced(kind.__name__, vars(kind))]
        for thing in things:
            found += self._replaced(type(thing).__name__, dict(_hiding_methods(thing, classes)))
        for name in dict.fromkeys(["torch.nn.functional", *(kind.__module__ for kind in classes)]):
            in_the_file = self._replaced(name, getattr(sys.modules.get(name), "__dict__", {}))
            found += [one for one in in_the_file if not one.by]  # it also holds what it imports from others
        by_name = {one.name: one for one in found}
        self.run.note(ReplacedMethods(found=list(by_name.values())[:MAX_REPLACEMENTS]))

    def _replaced(self, owner: str, attributes: Mapping[str, Any]) -> Iterator[Replacement]:
        for attribute, value in attributes.items():
            while type(value) in (MethodType, staticmethod, classmethod, functools.partial):
                value = value.func if type(value) is functools.partial else value.__func__
            by = _package(value.__globals__.get("__name__")) if type(value) is FunctionType else None
            if by is None or by in _ORDINARY:
                continue
            name = f"{owner}.{attribute}"
            if place := places.defined("replacement", value, self.run.options.text):
                text = place.source[0] if place.source else None
                yield Replacement(name=name, by=None, file=place.file, line=place.line, text=text)
            elif by:
                yield Replacement(name=name, by=by, file=None, line=None, text=None)


def _hiding_methods(thing: object, classes: list[type]) -> Iterator[tuple[str, object]]:
    """Its own attributes that stand in front of a method of one of these classes."""
    for name, value in getattr(thing, "__dict__", {}).items():
        if type(value) in (FunctionType, MethodType, functools.partial):
            owner = next((kind for kind in type(thing).__mro__ if name in vars(kind)), None)
            if owner in classes and callable(vars(owner)[name]):
                yield name, value


def _package(module_name: object) -> str:
    return str(module_name or "").partition(".")[0]
