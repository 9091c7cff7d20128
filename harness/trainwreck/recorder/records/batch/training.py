"""Writes the micro-batches of each sampled step."""

import math
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from trainwreck.recorder.batches.batch import Samples
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.loop.trained_model import traits_of
from trainwreck.recorder.records.batch.contents import digest_of, inputs_of, tensors_given_to, tokens_of
from trainwreck.recorder.records.batch.fingerprints import RowValues, fingerprints_of, row_values
from trainwreck.recorder.records.batch.targets import TargetsObserver, TokenTargets
from trainwreck.recorder.records.cadence import FIRST_STEPS
from trainwreck.run import format
from trainwreck.run.records.batch import NO_LOADER, TRAINING_SET, Batch, Input

FIRST_ROWS = 32  # small batches of tokens are followed until so many rows were seen
TOKENS_OF_A_STEP, SAMPLES_OF_A_STEP = 2**17, 4096
BATCHES_WITH_TOKENS = 16  # in a step


class TrainingBatchObserver(TargetsObserver):
    part = "batch"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._inputs: MutableMapping[ForwardCall, Callable[[], list[Input]]] = weakref.WeakKeyDictionary()
        self._values: MutableMapping[ForwardCall, RowValues] = weakref.WeakKeyDictionary()
        self._targets: dict[ForwardCall, TokenTargets] = {}
        self._rows_of_tokens = 0

    def after_forward(
        self, step_state: StepState, call: ForwardCall, outputs: Mapping[str, torch.Tensor]
    ) -> None:
        super().after_forward(step_state, call, outputs)
        given = tensors_given_to(call)
        if self.run.options.text:  # an input could be worked out from them
            self._values[call] = row_values(call.fed, given, outputs)
        if call.fed and call.inputs and step_state.backward_passes < BATCHES_WITH_TOKENS:
            leaves = sum(map(torch.is_tensor, tree_leaves((call.inputs.args, call.inputs.kwargs))))
            # Rows are compared only where no input lies deeper, in a list of dicts, say.
            self._inputs[call] = inputs_of(given, self.run.nth_step < FIRST_STEPS and leaves == len(given))

    def study(self, fed: TokenTargets) -> None:
        room = TOKENS_OF_A_STEP - sum(one.ids.size for one in self._targets.values())
        if len(self._targets) < BATCHES_WITH_TOKENS and room > 0:
            self._targets[fed.call] = fed
            self._rows_of_tokens += len(fed.documents)

    def before_update(self, step_state: StepState, optimizer: torch.optim.Optimizer | None) -> None:
        read = {micro: micro.samples for micro in step_state.micro_batches if micro.samples is not None}
        count, passes = sum(len(samples.figures) for samples in read.values()), step_state.backward_passes
        has_samples = count <= SAMPLES_OF_A_STEP and all(samples.is_whole for samples in read.values())
        for number, (micro, samples) in enumerate(read.items(), 1):
            details = {"calls": len(micro.calls), "passes": passes, "is_last": number == len(read)}
            self.run.note(self._record(micro, samples, has_samples, details))
        self.end()
        if not 0 < self._rows_of_tokens < FIRST_ROWS or self.run.nth_step >= FIRST_ROWS:
            self.sleep_until_sampled()

    def end(self) -> None:
        self._targets = {}

    def _record(
        self, micro: MicroBatch, samples: Samples, has_samples: bool, details: dict[str, Any]
    ) -> Batch:
        call = [call for call in micro.calls if call.batch is not None][-1]
        assert call.batch is not None and call.fed is not None
        draw, fed, model, text = call.draw, self._targets.get(call), call.model, self.run.options.text
        tokens = None
        if fed is not None:
            grids = {"targets": fed.targets, "decoder_ids": fed.ids if fed.to_decoder else None}
            tokens = tokens_of(call.batch, fed.special, text, TOKENS_OF_A_STEP, None, **grids)
        if draw is not None:
            details |= {"draw": draw.number, "workers": draw.workers}
        first, last = (self._values.get(one, RowValues()) for one in (call, micro.calls[-1]))
        values = RowValues(first.inputs, last.outputs)
        is_early = fed is not None and fed.causal and self.run.nth_step <= 2
        return Batch(
            phase="train",
            number=micro.index,
            shape=call.fed.shape,
            digest=digest_of(call.fed),
            source=NO_LOADER if draw is None else TRAINING_SET,
            rows=draw.rows if draw and has_samples else None,
            traits=[] if model is None else traits_of(model).names(),
            tokens=tokens,
            inputs=self._inputs.pop(call, list)(),
            samples=format.pack(samples.figures) if has_samples else None,
            loss=None if micro.scaled_loss is None else micro.loss,
            details=details | _mean_loss(samples),
            fingerprints=fingerprints_of(call.batch, samples, values, text) if has_samples else None,
            given_labels=draw.given_labels if draw and is_early else None,
        )


def _mean_loss(samples: Samples) -> dict[str, float]:
    """Over the supervised tokens, or else the samples, as the recorder measured it."""
    figures = samples.figures
    items = np.where(figures["flags"] & format.PER_SEQUENCE, 1, np.maximum(figures["supervised"], 0))
    if not samples.is_whole or not (figures["flags"] & format.MEASURED).all() or not items.any():
        return {}
    mean = float(np.average(figures["loss"], weights=items))
    return {"items": int(items.sum()), "mean_loss": mean} if math.isfinite(mean) else {}
