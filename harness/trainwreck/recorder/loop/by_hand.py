"""Notices an update that no optimizer made, as in `weight -= 0.1 * weight.grad`."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import TrainedModel
from trainwreck.recorder.tensors.measures import spread_out, weight_sample
from trainwreck.recorder.tensors.transfer import Fetched, fetch, values_at

# SAM and adversarial training move the weights by hand a few times, and then call their optimizer.
MOVES_BEFORE_A_STEP = 12


class WeightsAtBackward:
    """The weights as a backward pass left them."""

    def __init__(self, trained_model: TrainedModel, returned: Mapping[int, torch.Tensor] | None) -> None:
        self._trained_model, self._versions = trained_model, _versions(trained_model)
        self._steepest: dict[str, torch.Tensor] = {}  # of an embedding, only a few rows move
        for name, weight in trained_model.trainable(spread_out):
            grad = weight.grad if returned is None else returned.get(id(weight))
            if (
                grad is not None
                and grad.layout == torch.strided
                and grad.is_floating_point()
                and grad.numel()
            ):
                self._steepest[name] = torch.stack([grad.argmax(), grad.argmin()])
        self._values = self._sampled()

    def were_written(self) -> bool:
        """Reads nothing from the device, and misses an update through `weight.data`."""
        return _versions(self._trained_model) != self._versions

    def have_moved(self) -> bool:
        pairs = zip(self._values, self._sampled(), strict=False)
        return any(then.shape != now.shape or (then.value != now.value).any() for then, now in pairs)

    def _sampled(self) -> list[Fetched]:
        weights, sample = dict(self._trained_model.trainable()), weight_sample(self._trained_model)
        return ([sample] if sample else []) + [
            fetch(values_at(weights[name].detach(), position.to(weights[name].device)), is_ours=True)
            for name, position in self._steepest.items()
            if name in weights
        ]


def _versions(trained_model: TrainedModel) -> list[int]:
    return [weight._version for _, weight in trained_model.trainable()]


@dataclass
class DoubtfulSteps:
    """Updates by hand of weights that an optimizer holds. They are steps only if it never takes one."""

    steps: list[tuple[StepState, Fetched | None]] = field(default_factory=list)  # with the weights after each

    def add(self, step_state: StepState, trained_model: TrainedModel) -> None:
        taken = {micro for earlier, _ in self.steps for micro in earlier.micro_batches}
        passes = deque(micro for micro in step_state.micro_batches if micro not in taken)
        step = replace(step_state, open_calls=deque(), micro_batches=passes, backward_passes=len(passes))
        self.steps.append((step, weight_sample(trained_model)))

    def confirm(self) -> list[tuple[StepState, Fetched | None]]:
        steps, self.steps = self.steps, []
        for step_state, _ in steps:
            for index, micro in enumerate(step_state.micro_batches):
                micro.index = index
                for call in micro.calls:
                    call.inputs = None  # the weights are no longer those of this pass
        return steps
