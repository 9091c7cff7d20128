"""What has happened since the last update: one optimizer step in the making."""

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trainwreck.recorder.batches.batch import Samples
from trainwreck.recorder.calls import Call
from trainwreck.recorder.measures import GradientNorms

if TYPE_CHECKING:
    from trainwreck.recorder.probes.gradient import GradientProbe

MAX_OPEN_CALLS = 16
MAX_MICRO_BATCHES = 1024
MAX_INPUT_BYTES = 2**28


@dataclass
class MicroBatch:
    index: int
    loss: float  # as it went into the backward pass, less any loss scale
    calls: list[Call]
    samples: Samples | None

    @property
    def unsupervised(self) -> bool:
        return self.samples is not None and not self.samples.figures["supervised"].any()


@dataclass
class Window:
    """Every part is bounded, since a loop may call a model, or its backward, and never step."""

    open_calls: deque[Call] = field(default_factory=lambda: deque(maxlen=MAX_OPEN_CALLS))
    micro_batches: deque[MicroBatch] = field(default_factory=lambda: deque(maxlen=MAX_MICRO_BATCHES))
    backward_passes: int = 0
    loss: float | None = None
    input_bytes: int = 0
    wrappers: list[str] = field(default_factory=list)
    scaler: Any = None
    scale: float = 1.0
    engine: Any = None  # DeepSpeed's
    norms: GradientNorms | None = None
    learning_rate: float | None = None
    updating: bool = False
    probe: "GradientProbe | None" = None

    def open(self, call: Call) -> None:
        """A call waits here for its backward pass. Evaluation without `no_grad` never sends one."""
        self.open_calls.append(call)
        size = self.input_bytes
        for waiting in reversed(self.open_calls):
            size += waiting.inputs.size if waiting.inputs else 0
            if size > MAX_INPUT_BYTES:
                waiting.inputs = None

    def add(self, loss: float | None, calls: list[Call], samples: Samples | None) -> None:
        self.micro_batches.append(MicroBatch(self.backward_passes, loss or 0.0, calls, samples))
        self.backward_passes += 1
        self.input_bytes += sum(call.inputs.size for call in calls if call.inputs)
        if loss is not None:
            self.loss = (self.loss or 0.0) + loss
        self.open_calls.clear()
        self.norms, self.updating = None, False
