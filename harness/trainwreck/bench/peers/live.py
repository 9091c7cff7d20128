"""Finds the places in an unmodified script at which its author would have attached a tool."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwreck.bench.peers.message_log import MessageLog


@dataclass(frozen=True)
class Loop:
    """A plain training loop, just before its first forward pass. `forward` makes that pass."""

    model: Any
    optimizer: Any
    forward: Callable[[], Any]


@dataclass(frozen=True)
class Step:
    """A step with its gradients in place, just before the update. `loss` is this rank's, and may be NaN."""

    model: Any
    optimizer: Any
    loss: float


class LiveRun(MessageLog):
    """Append callbacks to the lists. A script either uses Trainer or has a plain loop."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.on_trainer: list[Callable[[Any], object]] = []  # given each Trainer, as its `train` is called
        self.on_loop: list[Callable[[Loop], object]] = []
        self.on_step: list[Callable[[Step], object]] = []
        self.on_end: list[Callable[[], object]] = []  # where the script ends without an error
        self.step = 1
        self._losses: list[Any] = []

    def start(self) -> None:
        import torch
        from transformers import Trainer

        build, call, train = torch.optim.Optimizer.__init__, torch.nn.Module.__call__, Trainer.train
        optimizers = []

        @functools.wraps(build)
        def note_optimizer(optimizer: Any, *values: Any, **settings: Any) -> None:
            build(optimizer, *values, **settings)
            optimizers.append(optimizer)

        def await_loop(module: Any, *values: Any, **batch: Any) -> Any:
            if optimizers and module.training and torch.is_grad_enabled():
                stop_waiting()
                self._join_loop(Loop(module, optimizers[-1], lambda: module(*values, **batch)))
            return call(module, *values, **batch)

        def stop_waiting() -> None:
            torch.optim.Optimizer.__init__, torch.nn.Module.__call__ = build, call

        @functools.wraps(train)
        def join_and_train(trainer: Any, *values: Any, **settings: Any) -> Any:
            stop_waiting()
            self._join_trainer(trainer)
            return train(trainer, *values, **settings)

        torch.optim.Optimizer.__init__, torch.nn.Module.__call__ = note_optimizer, await_loop
        Trainer.train = join_and_train

    def _join_trainer(self, trainer: Any) -> None:
        from transformers import TrainerCallback

        run, take_step = self, trainer.training_step

        class Steps(TrainerCallback):
            def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                run.step = state.global_step + 1

            def on_pre_optimizer_step(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
                run._tell_step(model, optimizer, sum)  # Trainer has scaled each micro-batch's loss

        def keep_loss(*values: Any, **settings: Any) -> Any:
            self._losses.append(loss := take_step(*values, **settings))
            return loss

        self.step, trainer.training_step = 1, keep_loss
        trainer.add_callback(Steps())
        for callback in self.on_trainer:
            callback(trainer)

    def _join_loop(self, loop: Loop) -> None:
        import torch

        for callback in self.on_loop:
            callback(loop)
        backward, updates = torch.Tensor.backward, 0
        outputs: list[Any] = []

        def begin_pass(module: Any, _: Any) -> None:
            if module.training:
                self.step = updates + 1

        def keep_output(_: Any, __: Any, output: Any) -> None:
            outputs[:] = [getattr(output, "loss", None)]

        # The model's own loss is preferred: the one that is sent backward may be scaled.
        def keep_loss(loss: Any, *values: Any, **settings: Any) -> None:
            own = outputs.pop() if outputs else None
            self._losses.append((loss if own is None else own).detach())
            backward(loss, *values, **settings)

        def before_update(*_: Any) -> None:
            nonlocal updates
            updates += 1
            self._tell_step(loop.model, loop.optimizer, lambda losses: sum(losses) / len(losses))

        loop.model.register_forward_pre_hook(begin_pass)
        loop.model.register_forward_hook(keep_output)
        loop.optimizer.register_step_pre_hook(before_update)
        torch.Tensor.backward = keep_loss

    def _tell_step(self, model: Any, optimizer: Any, combine: Callable[[list[Any]], Any]) -> None:
        losses, self._losses = self._losses, []
        for callback in self.on_step if losses else ():
            callback(Step(model, optimizer, float(combine(losses))))
