"""State of the current optimizer step."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from trainwreck.recorder.batches.batch import Samples
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.tensors.measures import GradientNorms
from trainwreck.recorder.tensors.transfer import Fetched
from trainwreck.run.records.call import Call
from trainwreck.run.records.graph import Graph

MAX_OPEN_CALLS = 16
MAX_MICRO_BATCHES = 1024
MAX_CALLS = 4 * MAX_MICRO_BATCHES


class Engine(Protocol):
    """A library that keeps the gradients and the optimizer's state to itself."""

    name: str

    def figures(self) -> dict[str, Any]:
        """The fields of `Step` that only it knows, after an update."""


@dataclass(eq=False)
class MicroBatch:
    index: int
    calls: list[ForwardCall]
    scaled_loss: Fetched | None  # as it went into the backward pass; None where that was no scalar
    weight: float  # by which an engine multiplies it
    scale: Fetched | None  # a GradScaler's
    gradients_were_held: bool  # through its forward pass, from an earlier one
    samples: Samples | None = None
    was_read: bool = False

    @property
    def loss(self) -> float:
        if self.scaled_loss is None:
            return 0.0
        return float(self.scaled_loss) * self.weight / (float(self.scale) if self.scale else 1.0)

    @property
    def input_bytes(self) -> int:
        return sum(call.fed.size for call in self.calls if call.fed)

    @property
    def unsupervised(self) -> bool:
        return self.samples is not None and not self.samples.figures["supervised"].any()


@dataclass(eq=False)
class StepState:
    """Every part is bounded, since a loop may call a model, or its backward, and never step."""

    open_calls: deque[ForwardCall] = field(default_factory=lambda: deque(maxlen=MAX_OPEN_CALLS))
    micro_batches: deque[MicroBatch] = field(default_factory=lambda: deque(maxlen=MAX_MICRO_BATCHES))
    backward_passes: int = 0
    called: Counter[type] = field(default_factory=Counter)  # outermost calls, with gradients or without
    wrappers: list[str] = field(default_factory=list)
    scaler: torch.amp.GradScaler | None = None
    loss_scale: Fetched | None = None
    scaler_stepped: bool = False  # the update goes through its `step`
    engine: Engine | None = None
    norms: GradientNorms | None = None
    norms_by_run: dict[object, GradientNorms | None] = field(default_factory=dict)  # until the run is known
    rates: list[Fetched] = field(default_factory=list)
    # In a sampled step: the calls since the last update, whose details may be Fetched, and the first loss's graph.
    calls: deque[Call] = field(default_factory=lambda: deque(maxlen=MAX_CALLS))
    graph: Callable[[], Graph] | None = None
    updating: bool = False

    @property
    def scale(self) -> float:
        return float(self.loss_scale) if self.loss_scale else 1.0

    @property
    def learning_rate(self) -> float | None:
        return max(map(float, self.rates), default=None)

    @property
    def loss(self) -> float | None:
        losses = [micro.loss for micro in self.micro_batches if micro.scaled_loss is not None]
        return sum(losses) if losses else None

    def open(self, call: ForwardCall, spare_bytes: int) -> None:
        """A call waits here for its backward pass. Evaluation without `no_grad` never sends one.

        Earlier calls' inputs are let go where keeping them would take more than `spare_bytes`.
        """
        size = 0
        for earlier in (*reversed(self.open_calls), *self._latest_calls()):
            if earlier.inputs is not None:
                size += earlier.inputs.size
                earlier.inputs = earlier.inputs if size <= spare_bytes else None
        self.open_calls.append(call)

    def _latest_calls(self) -> list[ForwardCall]:
        calls = []
        for micro in reversed(self.micro_batches):
            calls += micro.calls
            if not any(call.inputs for call in micro.calls):
                break
        return calls

    def add(
        self, calls: list[ForwardCall], loss: Fetched | None, weight: float, gradients_held: bool
    ) -> MicroBatch:
        micro = MicroBatch(self.backward_passes, calls, loss, weight, self.loss_scale, gradients_held)
        self.micro_batches.append(micro)
        self.backward_passes += 1
        self.open_calls.clear()
        self.norms, self.norms_by_run, self.updating = None, {}, False
        return micro

    def start_again(self) -> None:
        """The loop has thrown the gradients away, so the passes so far are no part of the coming update."""
        self.micro_batches.clear()
        self.backward_passes = 0

    def called_modules(self) -> list[torch.nn.Module]:
        called = dict.fromkeys(call.module() for micro in self.micro_batches for call in micro.calls)
        return [module for module in called if module is not None]
