"""Reads from the loss itself which token it expects of each position."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.batches.batch import HostBatch
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.loop.trained_model import traits_of
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.batch.special_tokens import special_tokens_of
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.recorder.tensors.graph import ignored_index, nearest
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run.records.graph import NO_REDUCTION
from trainwreck.run.tokens import IGNORED, NO_TOKEN, Grid, TokenGrid, ahead


@dataclass(eq=False)
class TokenTargets(TokenGrid):
    call: ForwardCall
    batch: HostBatch
    has_fused_loss: bool  # the model builds no logits when it is given labels
    is_last: bool  # of its step's micro-batches


@dataclass
class _CrossEntropy:
    """What a loss's autograd node says of its targets."""

    targets: Fetched
    ignored: int
    class_weights: Fetched | None
    factors: Fetched | None = None  # the gradient of each loss, where the script may mask the losses itself

    def grid(self, sequences: int, length: int) -> Grid | None:
        targets = self.targets.value.ravel().astype(np.int64)
        # A batch that is flattened first and shifted then loses one target, and not one of each sequence.
        lost = -targets.size % sequences
        width = (targets.size + lost) // sequences
        if lost > 1 or width not in (length, length - 1) or width == 1:
            return None
        left_out = targets == self.ignored
        if self.class_weights is not None:
            left_out |= self.class_weights.value[np.where(left_out, 0, targets)] == 0
        if self.factors is not None:
            left_out |= self.factors.value.ravel() == 0
        grid = np.full((sequences, length), IGNORED, np.int64)
        grid[:, :width].flat[: targets.size] = np.where(left_out, IGNORED, targets)
        return grid


@dataclass
class _Passes:
    """What a call's forward and backward pass show. The first observer to hear of them reads it for all."""

    outputs: set[str] = field(default_factory=set)
    losses: list[_CrossEntropy] | None = None
    pulls: Fetched | None = None


_passes = weakref.WeakKeyDictionary[ForwardCall, _Passes]()


class TargetsObserver(Observer):
    """Hands `study` each micro-batch of tokens, just before the update."""

    def study(self, fed: TokenTargets) -> None:
        raise NotImplementedError

    def after_forward(
        self, step_state: StepState, call: ForwardCall, outputs: Mapping[str, torch.Tensor]
    ) -> None:
        if call in _passes:
            return
        passes = _passes[call] = _Passes(set(outputs))

        def keep_pulls(gradient: torch.Tensor | None) -> None:
            passes.pulls = None if gradient is None else self.run.guard(self.part, _strongest_pulls, gradient)

        logits, ids = outputs.get("logits", outputs.get("0")), call.fed and call.fed.ids
        is_per_token = ids and type(logits) is torch.Tensor and logits.shape[:-1] == ids.shape
        if is_per_token and logits.grad_fn is not None and "loss" not in outputs:
            logits.register_hook(keep_pulls)

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: torch.Tensor) -> None:
        if (call := _only_batch(calls)) and (passes := _passes.setdefault(call, _Passes())).losses is None:
            nodes = [] if self.run.settings.get("objective") else nearest(loss, "NllLoss")
            passes.losses = [found for node in nodes if (found := self._fetch(node))]

    def _fetch(self, node: torch.autograd.graph.Node) -> _CrossEntropy | None:
        targets, weights = saved_tensors.read(node, "target"), saved_tensors.read(node, "weight")
        if targets is None:
            return None
        found = _CrossEntropy(
            fetch(targets), ignored_index(node), None if weights is None else fetch(weights)
        )

        def keep_factors(gradients: tuple[Any, ...]) -> None:
            found.factors = None if gradients[0] is None else self.run.guard(self.part, fetch, gradients[0])

        if node._saved_reduction == NO_REDUCTION:
            node.register_prehook(keep_factors)
        return found

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        call = _only_batch(micro.calls)
        if call is None or (batch := call.batch) is None or call not in _passes:
            return
        model, passes = call.model, _passes[call]
        decoder_ids = _decoder_ids(batch) if traits_of(model).encoder_decoder else None
        ids = (batch.ids if decoder_ids is None else decoder_ids).astype(np.int64)
        if passes.losses is None or ids.shape[1] < 2:
            return
        untaught = TokenTargets(
            special=special_tokens_of(self.run, model),
            causal=traits_of(model).causal,
            to_decoder=decoder_ids is not None,
            ids=ids,
            targets=np.full_like(ids, IGNORED),
            real=batch.real,
            documents=batch.bounds(),
            call=call,
            batch=batch,
            has_fused_loss="logits" not in passes.outputs,
            is_last=micro is step_state.micro_batches[-1],
        )
        is_likelihood = not self.run.settings.get("objective")
        self.study(self._taught(untaught, passes, model) if is_likelihood else untaught)

    def _taught(self, fed: TokenTargets, passes: _Passes, model: torch.nn.Module) -> TokenTargets:
        grids = [loss.grid(*fed.ids.shape) for loss in passes.losses or ()]
        if scored := [replace(fed, targets=grid) for grid in grids if grid is not None]:
            # An auxiliary head may look further ahead than the main one.
            return max(scored, key=lambda one: one.offsets["next"]) if len(scored) > 1 else scored[0]
        pulled = passes.pulls and replace(fed, targets=passes.pulls.value)
        # A loss that rewards what the model wrote itself also pulls up the next token, and teaches no text.
        if pulled and (pulled.mostly("same") or pulled.mostly("later")):
            return pulled
        # A fused or smoothed loss hides its targets, and takes them from the labels by convention.
        from_the_model = passes.outputs & {"loss", "label_mask"} and fed.call.loss_output != "logits"
        is_hidden = from_the_model or self.run.settings.get("label_smoothing_factor")
        labels = fed.batch.labels if is_hidden and traits_of(model).follows_conventions else None
        if labels is not None and labels.shape == fed.ids.shape:
            labels = labels.astype(np.int64)
            return replace(fed, targets=ahead(labels, 1, IGNORED) if fed.causal else labels)
        return fed


def _only_batch(calls: list[ForwardCall]) -> ForwardCall | None:
    """With two batches behind one loss, there is no telling whose targets are whose."""
    fed = [call for call in calls if call.fed is not None and call.module() is not None]
    return fed[0] if len(fed) == 1 else None


def _decoder_ids(batch: HostBatch) -> Grid | None:
    if batch.decoder_ids is not None or not batch.has_target or batch.labels is None:
        return batch.decoder_ids
    return np.pad(batch.labels[:, :-1], ((0, 0), (1, 0)), constant_values=NO_TOKEN)


@torch.no_grad()
def _strongest_pulls(gradient: torch.Tensor) -> Fetched:
    """Whatever the formula, a position's target is the argmin of the logits' gradient."""
    pulls, tokens = gradient.min(-1)
    return fetch(tokens.masked_fill(~(pulls < 0), IGNORED), is_ours=True)
