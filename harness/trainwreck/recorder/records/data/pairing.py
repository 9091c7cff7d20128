"""Scores a model's outputs against their own targets, and against other samples' targets."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.recorder.tensors.graph import ignored_index, nearest
from trainwreck.recorder.tensors.transfer import Fetched, fetch, values_at
from trainwreck.run.measurements.agreement import Pairing

FIRST_LOOK = 64  # and then each time the steps have doubled
SAMPLES = 2048
DENSE_STEPS, DENSE_ROWS = 32, 64  # of a look, and of each of its steps
POSITIONS, MIN_POSITIONS = 256, 16
_PAIRINGS = 32
_LOSS_RATIO = (0.5, 2)
_ELEMENTWISE: dict[str, Any] = {
    **dict.fromkeys(("MseLoss", "SmoothL1Loss", "HuberLoss"), functional.mse_loss),
    "BinaryCrossEntropyWith": functional.binary_cross_entropy_with_logits,
}


class PairingObserver(Observer):
    """Of a classifier or a regressor, from the answers that the recorder has read in the steps before each look."""

    part = "pairing"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._seen: list[tuple[float, float, float]] = []  # target, output, loss
        self._classes, self._look = False, FIRST_LOOK

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        batch = micro.calls[0].batch if len(micro.calls) == 1 else None
        answers = batch.answers if batch else {}
        if batch and "label" in answers and batch.sequence_loss is not None:
            # A policy gradient weights a cross-entropy by rewards, and has no labels to learn.
            mean = float(batch.sequence_loss.mean())
            if _LOSS_RATIO[0] * mean <= micro.loss * step_state.backward_passes <= _LOSS_RATIO[1] * mean:
                rows = zip(answers["label"], answers["prediction"], batch.sequence_loss.tolist(), strict=True)
                self._seen += [row for row in rows if row[0] >= 0]
                self._classes = True
        elif "target" in answers and not self._classes:
            for target, output in zip(answers["target"], answers["output"], strict=True):
                self._seen.append((target, output, (target - output) * (target - output)))
        elif self.run.nth_step > 1 and not self._seen:
            self.sleep_until()

    def after_update(self, step_state: StepState) -> None:
        step, begins = self.run.nth_step, self._look // 2
        if step == begins:
            self._seen = []
        if step >= self._look or (step > begins and len(self._seen) >= SAMPLES):
            if self._seen and np.isfinite(seen := np.array(self._seen[-SAMPLES:])).all():
                self.run.note(_scored(seen, self._classes))
            self._seen, self._look = [], 2 * self._look
            self.sleep_until(self._look // 2)


def _scored(seen: NDArray[Any], classes: bool) -> Pairing:
    targets, outputs, losses = seen.T

    def score(paired: NDArray[Any]) -> float:
        if classes:
            return float((paired == outputs).mean())
        return float(((paired - paired.mean()) * outputs).mean() / (paired.std() * outputs.std() or math.inf))

    generator = np.random.default_rng(0)
    mismatched = [score(generator.permutation(targets)) for _ in range(_PAIRINGS)]
    shares = np.unique(targets, return_counts=True)[1] / len(targets)
    return Pairing(
        classes=classes,
        samples=len(targets),
        own=score(targets),
        mismatched=float(np.mean(mismatched)),
        noise=float(np.std(mismatched)),
        loss=float(losses.mean()),
        constant_loss=float(-(shares * np.log(shares)).sum() if classes else targets.var()),
    )


class DensePairingObserver(Observer):
    """Of many values for each sample, such as a mask, from the loss's operands before each look and the end."""

    part = "dense-pairing"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._losses: list[Fetched] = []
        self._look = FIRST_LOOK
        self.sleep_until(FIRST_LOOK - DENSE_STEPS + 1)

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        if len(calls) != 1 or calls[0].fed is None or step_state.micro_batches[-1].index:
            return
        for node in nearest(loss, "NllLoss2D", *_ELEMENTWISE):
            if (losses := _own_and_neighbours(node, calls[0].fed.shape[0])) is not None:
                self._losses.append(fetch(losses, is_ours=True))
                return

    def after_update(self, step_state: StepState) -> None:
        if not self._losses:
            self.sleep_until()
        elif self.run.nth_step >= self._look:
            self._write(self.run.next_step)
            self._look *= 2
            self.sleep_until(self._look - DENSE_STEPS + 1 if self._look > 2 * FIRST_LOOK else 0)

    def end(self) -> None:
        if len(self._losses) >= DENSE_STEPS // 2:
            self._write(self.run.next_step - 1)

    def _write(self, step: int) -> None:
        (own, other), self._losses = np.hstack([one.value for one in self._losses]).astype(np.float64), []
        if np.isfinite(own).all() and np.isfinite(other).all() and (own != other).any():
            found = Pairing(
                classes=False,
                dense=True,
                samples=len(own),
                own=-float(own.mean()),
                mismatched=-float(other.mean()),
                noise=float((other - own).std() / math.sqrt(len(own))),
                loss=float(own.mean()),
                constant_loss=float(other.mean()),
            )
            self.run.note(found.at(step))


@torch.no_grad()
def _own_and_neighbours(node: torch.autograd.graph.Node, rows: int) -> torch.Tensor | None:
    """Two rows of losses, with a column for each sample."""
    criterion = next((one for start, one in _ELEMENTWISE.items() if node.name().startswith(start)), None)
    outputs, targets = saved_tensors.read(node, "self"), saved_tensors.read(node, "target")
    if outputs is None or targets is None or targets.ndim < 2 or not 1 < len(targets) == rows:
        return None
    size, rows = targets[0].numel(), min(rows, DENSE_ROWS)
    if size < MIN_POSITIONS or (criterion and outputs.shape != targets.shape):
        return None
    positions = torch.arange(0, size, size // POSITIONS | 1, device=targets.device)
    samples = torch.arange(rows, device=targets.device)[:, None]
    own = values_at(targets, samples * size + positions)
    both = torch.stack([own, own.roll(1, 0)])
    if criterion:
        values = values_at(outputs, samples * size + positions).float().expand_as(both)
        return criterion(values, both.float(), reduction="none").mean(-1)
    classes, counted = outputs.shape[1], (both != ignored_index(node)).all(0)
    picked = values_at(outputs, (samples * classes + both.clamp(0, classes - 1)) * size + positions).float()
    return -(picked * counted).mean(-1)
