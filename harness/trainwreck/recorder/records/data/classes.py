"""Reads a classifier's targets from its loss, until it has seen a second class among them."""

import re
from dataclasses import replace

import numpy as np
import torch

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.recorder.tensors.graph import ignored_index, nearest, shape_at
from trainwreck.recorder.tensors.transfer import Fetched, fetch_some
from trainwreck.run.measurements.targets import TargetClasses
from trainwreck.run.records.graph import NO_REDUCTION

SAMPLED_TARGETS = 4096
CLASSES_KEPT = 4
LAST_STEP = 4096
_KEEPS_THE_CLASSES = re.compile(
    "LogSoftmax|View|UnsafeView|Reshape|Transpose|Permute|Clone|ToCopy|Upsample|Index"
)


class ClassesObserver(Observer):
    """Writes `TargetClasses` whenever the steps have doubled, and at the end."""

    part = "target-classes"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._samples: list[Fetched] = []
        self._seen: TargetClasses | None = None
        self._written: TargetClasses | None = None

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        for node in nearest(loss, "NllLoss"):
            # With no reduction, the script may mask the losses itself.
            targets = None if node._saved_reduction == NO_REDUCTION else saved_tensors.read(node, "target")
            if targets is None or not targets.numel():
                continue
            pixels = targets.ndim > 2 and min(targets.shape[1:]) > 1
            if pixels or _scores_fixed_classes(node):
                self._samples.append(fetch_some(targets, SAMPLED_TARGETS))
                self._seen = self._seen or TargetClasses(
                    steps=0, targets=0, ignored=0, ignore_index=ignored_index(node), classes=[], pixels=pixels
                )

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        seen, step = self._seen, self.run.nth_step
        if seen is None or not self._samples:
            return self.sleep_until()
        values, self._samples = np.concatenate([sample.value for sample in self._samples]), []
        counted = values[values != seen.ignore_index]
        self._seen = replace(
            seen,
            steps=step,
            targets=seen.targets + values.size,
            ignored=seen.ignored + values.size - counted.size,
            classes=sorted({*seen.classes, *np.unique(counted).tolist()})[:CLASSES_KEPT],
        )
        if len(self._seen.classes) > 1 or step >= LAST_STEP:
            self.sleep_until()
        if len(self._seen.classes) > 1 or step.bit_count() == 1:
            self._write(self.run.next_step)
        return None

    def end(self) -> None:
        self._write(self.run.next_step - 1)

    def _write(self, step: int) -> None:
        if self._seen is not None and self._seen.steps and self._seen is not self._written:
            self.run.note(self._seen.at(step))
            self._written = self._seen


def _scores_fixed_classes(criterion: torch.autograd.graph.Node) -> bool:
    """The logits are a linear layer's outputs. A contrastive loss scores candidates, and its target may always be 0."""
    node, number = criterion.next_functions[0]
    classes = shape_at(node, number)[1:2]
    while node is not None and _KEEPS_THE_CLASSES.match(node.name()):
        node = node.next_functions[0][0]
    if node is None or not node.name().startswith(("Addmm", "Mm")) or shape_at(node, 0)[1:] != classes:
        return False
    weight = node.next_functions[-1][0]
    while weight is not None and weight.name().startswith(("TBackward", "ToCopy")):
        weight = weight.next_functions[0][0]
    return hasattr(weight, "variable")
