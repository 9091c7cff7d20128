"""A fused loss builds no logits. At a suspect step, each sequence is run again without its labels."""

import functools
import math
from collections import deque
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainwreck.recorder.batches import token_loss
from trainwreck.recorder.loop.forward_call import Inputs
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.loop.trained_model import traits_of
from trainwreck.recorder.probes import pieces
from trainwreck.recorder.probes.base import probe
from trainwreck.recorder.probes.replay import Sandbox
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.tensors.transfer import to_host
from trainwreck.run.tokens import IGNORED

SUSPECT_RATIO = 1.3  # of a step's loss to the recent median
HISTORY = 31
STEPS_PER_REPLAY = 32  # on average, after the first few
FREE_REPLAYS = 4
_TOKENS_AT_ONCE = 16
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "skip_logits")


class FusedLossObserver(Observer):
    """Fills in the samples' losses of a causal language model, where the forward pass gave none."""

    part = "fused-loss"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._recent: deque[float] = deque(maxlen=HISTORY)
        self._replays = 0

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        run = self.run
        if micro is not step_state.micro_batches[-1]:
            return
        unmeasured = list(filter(_is_unmeasured, step_state.micro_batches))
        if not unmeasured or run.settings.get("objective") or run.trained_model is None:
            self.sleep_until()
            return
        loss = step_state.loss or 0.0
        is_suspect = not self._recent or not loss <= SUSPECT_RATIO * median(self._recent)
        self._recent.extend([loss] if math.isfinite(loss) else [])
        if is_suspect and self._replays < FREE_REPLAYS + run.nth_step / STEPS_PER_REPLAY:
            self._replays += 1
            for one in unmeasured:
                call: Any = one.calls[0]
                targets, inputs = call.batch.labels[:, 1:], pieces.without(call.inputs, _FOR_THE_LOSS)
                losses = probe(run, call, functools.partial(_token_losses, targets), [inputs])
                token_loss.set_shifted(call.batch, losses, targets != IGNORED)
                one.samples = call.batch.samples(one.index)


def _is_unmeasured(micro: MicroBatch) -> bool:
    if len(micro.calls) != 1 or (batch := (call := micro.calls[0]).batch) is None or call.module() is None:
        return False
    has_labels = batch.labels is not None and batch.labels.shape == batch.ids.shape
    if batch.token_loss is not None or not has_labels or not traits_of(call.model).causal:
        return False
    return call.inputs is not None and pieces.row_count(call.inputs) == len(batch.ids)


def _token_losses(targets: NDArray[Any], box: Sandbox, inputs: Inputs) -> NDArray[Any]:
    box.eval()
    return np.array(
        [_losses_of_a_row(own, box, pieces.rows(inputs, [row])) for row, own in enumerate(targets)]
    )


def _losses_of_a_row(targets: NDArray[Any], box: Sandbox, inputs: Inputs) -> NDArray[Any]:
    logits = box.run(inputs).get("logits")
    if logits is not None and logits.ndim == 3:
        logits = logits[:, traits_of(box.model).virtual_tokens :]
    if logits is None or logits.shape[:-1] != (1, len(targets) + 1):
        raise CannotSee("the model returns no logits, even without labels")
    wanted = torch.tensor(targets.clip(0, logits.shape[-1] - 1), dtype=torch.int64, device=logits.device)
    parts = zip(logits[0, :-1].split(_TOKENS_AT_ONCE), wanted.split(_TOKENS_AT_ONCE), strict=True)
    log_probs = [part.float().log_softmax(1).gather(1, own[:, None]) for part, own in parts]
    return -to_host(torch.cat(log_probs)).ravel()
