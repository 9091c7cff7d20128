"""The modules whose state matters: those with a training mode, adapters, and those that get no gradient."""

import weakref
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Literal

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils.hooks import RemovableHandle

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import TrainedModel, is_compiled, unwrap
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.state.tensors import flags_of
from trainwreck.run.records.state import ModuleState, Ran, State

PASSES_IN_A_ROW = 8  # an adversarial example may be made in eval mode


def is_batch_norm(layer: torch.nn.Module) -> bool:
    return isinstance(layer, _BatchNorm) and layer.track_running_stats


def _role(layer: torch.nn.Module) -> Literal["dropout", "batch-norm", "adapter"] | None:
    if isinstance(layer, _DropoutNd):
        return "dropout" if layer.p > 0 else None
    return "batch-norm" if is_batch_norm(layer) else "adapter" if "base_layer" in layer._modules else None


def modal_layers(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Dropout and batch norm, but for those of a frozen part, which is often kept in eval mode."""
    for parent in model.modules():
        layers = [layer for layer in parent.children() if _role(layer) in ("dropout", "batch-norm")]
        if layers and any(parameter.requires_grad for parameter in parent.parameters()):
            yield from layers


def module_states(model: TrainedModel, ran: Mapping[str, Ran]) -> list[ModuleState]:
    modal = {layer for root in model.modules for layer in modal_layers(root)}
    return [
        ModuleState(
            name=name,
            class_name=type(module).__name__,
            role=_role(module),
            training=module.training,
            beside_trainable=module in modal or None,
            ran=ran.get(name),
            tags=flags_of(module),
        )
        for name, module in model.named_modules()
        if _role(module) or name in ran or flags_of(module)
    ]


class ModuleCalls:
    """Notes how the modules above some parameters run, for as long as one forward call lasts."""

    def __init__(self, parameters: Collection[str]) -> None:
        self.ran: dict[str, Ran] = {}
        paths = [name.split(".") for name in parameters]
        self._wanted = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
        self._hooks: list[RemovableHandle] = []

    def follow(self, model: TrainedModel, wrapped: torch.nn.Module) -> None:
        if any(map(is_compiled, (wrapped, *model.modules))):
            raise CannotSee(
                "some weights got no gradient, and the modules of a compiled model cannot be followed"
            )
        called = unwrap(wrapped)[0]
        for name, module in () if self._hooks else model.named_modules():
            if name in self._wanted and module is called:  # whose hooks have already been collected
                self._note(name)
            elif name in self._wanted:
                self._hooks.append(module.register_forward_pre_hook(partial(self._note, name)))

    def _note(self, name: str, *_: object) -> None:
        if not torch.compiler.is_compiling():
            # Only an autograd function's forward turns both kinds of differentiation off, outside inference mode.
            in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
            self.ran[name] = (
                "with-gradients" if torch.is_grad_enabled() else "checkpoint" if in_function else "no_grad"
            )

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class ModeObserver(Observer):
    """Writes a `State` if training goes on in eval mode. It asks one layer at each step."""

    part = "mode"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._layer: weakref.ref[torch.nn.Module] | None = None  # that began in training mode
        self._passes_off = self._off_since = 0

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        run, model = self.run, self.run.trained_model
        if model is None or not (run.steps_taken or run.driver.ends_steps):
            return  # until then, the model is a guess
        if self._layer is None:
            active = [layer for root in model.modules for layer in modal_layers(root) if layer.training]
            self._layer = weakref.ref(active[-1]) if active else None
            self.sleep_until(0 if active else float("inf"))
        elif getattr(self._layer(), "training", True):
            self._passes_off = 0
        else:
            self._off_since = self._off_since if self._passes_off else run.next_step
            self._passes_off += 1
            if self._passes_off == PASSES_IN_A_ROW:
                modules, training = module_states(model, {}), any(root.training for root in model.modules)
                state = State(moment="mode", nth_step=run.nth_step, modules=modules, training=training)
                run.note(state.at(self._off_since))
                self.sleep_until()
