"""Each token's loss, taken from what the forward pass already computed wherever that is possible."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainwreck.recorder.batches.batch import IGNORED, Batch
from trainwreck.recorder.batches.tensors import to_host
from trainwreck.recorder.graph import nodes_below

_SEARCHED_NODES = 48
_LOGITS_AT_ONCE = 2**24


def mark_supervised(batch: Batch, causal: bool) -> None:
    """What the labels say, until a measured loss says better."""
    labels = batch.labels
    if labels is not None and (batch.has_target or labels.shape == batch.ids.shape):
        batch.supervised = labels != IGNORED
        if causal and not batch.has_target:
            batch.supervised[:, :1] = False


def from_log_probs(batch: Batch, outputs: Mapping[str, Any]) -> bool:
    """trl's fused head returns each next token's log-probability, and builds no logits."""
    if "log_probs" not in outputs or "label_mask" not in outputs:
        return False
    width = batch.ids.shape[1] - 1  # prompt tuning puts virtual tokens in front
    losses, counted = -to_host(outputs["log_probs"])[:, -width:], to_host(outputs["label_mask"])[:, -width:]
    return _set_shifted(batch, losses, counted)


def from_graph(batch: Batch, loss: Any) -> bool:
    """A cross-entropy's autograd node holds the log-probabilities and targets, and a DPO loss's its margins."""
    sigmoids = []
    for node in nodes_below(loss, _SEARCHED_NODES):
        name = node.name()
        if name.startswith("NllLoss") and _plainly_saved(node._raw_saved_self):
            log_probs, targets = node._saved_self.detach(), node._saved_target
            ignored = node._saved_ignore_index
            counted = targets != (ignored - 2**64 if ignored >= 2**63 else ignored)
            if log_probs.ndim > 1:
                losses = -log_probs.gather(1, (targets * counted).unsqueeze(1))
                if _align(batch, to_host(losses).ravel(), to_host(targets).ravel(), to_host(counted).ravel()):
                    return True
        elif name.startswith("LogSigmoid") and _plainly_saved(node._raw_saved_self):
            sigmoids.append(node)
    if sigmoids:
        # With label smoothing, a second one has the margins turned round.
        margins = to_host(min(sigmoids, key=lambda node: node._sequence_nr())._saved_self).ravel()
        if 2 * len(margins) == len(batch.ids):
            batch.sequence_loss = np.tile(np.logaddexp(0, -margins), 2)
            return True
    return False


def from_logits(batch: Batch, logits: Any, causal: bool) -> bool:
    """The costly way, for a loss that is compiled, smoothed or gathered from several devices."""
    labels = batch.labels
    if labels is None or logits is None or tuple(logits.shape[:-1]) != labels.shape:
        return False
    # Labels that repeat the inputs can only be meant for the next position.
    if (
        not batch.has_target
        and labels.shape == batch.ids.shape
        and (causal or _repeat_the_inputs(batch, labels))
    ):
        labels = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
    targets = torch.from_numpy(labels.ravel()).to(logits.device, torch.int64)
    rows = max(_LOGITS_AT_ONCE // logits.shape[-1], 1)
    parts = zip(logits.detach().flatten(0, -2).split(rows), targets.split(rows), strict=True)
    losses = [
        torch.nn.functional.cross_entropy(part.float(), wanted, reduction="none") for part, wanted in parts
    ]
    return _align(batch, to_host(torch.cat(losses)), labels.ravel(), labels.ravel() != IGNORED)


def _repeat_the_inputs(batch: Batch, labels: NDArray[Any]) -> bool:
    return bool(np.all((labels == batch.ids) | (labels == IGNORED)))


def _plainly_saved(saved: Any) -> bool:
    """Reading a checkpointed or offloaded tensor would recompute it, or use it up."""
    return getattr(saved, "unpack_hook", None) is None


def _align(batch: Batch, losses: NDArray[Any], targets: NDArray[Any], counted: NDArray[Any]) -> bool:
    """Lay a flat list of losses over the batch, each on the token that was predicted."""
    sequences = len(batch.ids)
    if len(losses) % sequences:
        return False
    losses, targets, counted = (array.reshape(sequences, -1) for array in (losses, targets, counted))
    wanted = batch.labels if batch.has_target and batch.labels is not None else batch.ids
    if losses.shape == wanted.shape:
        if not batch.has_target and _predicts_next(batch, targets, counted):
            return _set_shifted(batch, losses[:, :-1], counted[:, :-1])
        batch.token_loss, batch.supervised = losses, counted
        return True
    if losses.shape[1] == 1:
        batch.sequence_loss = np.where(counted, losses, 0).ravel()
        return True
    return not batch.has_target and _set_shifted(batch, losses, counted)


def _predicts_next(batch: Batch, targets: NDArray[Any], counted: NDArray[Any]) -> bool:
    if (
        batch.labels is not None
        and batch.labels.ndim == 2
        and np.array_equal(targets[:, :-1], batch.labels[:, 1:])
    ):
        return True
    return bool(np.all((targets[:, :-1] == batch.ids[:, 1:]) | ~counted[:, :-1]))


def _set_shifted(batch: Batch, losses: NDArray[Any], counted: NDArray[Any]) -> bool:
    if losses.shape != (len(batch.ids), batch.ids.shape[1] - 1):
        return False
    batch.token_loss, batch.supervised = (
        np.zeros(batch.ids.shape, np.float32),
        np.zeros(batch.ids.shape, bool),
    )
    batch.token_loss[:, 1:], batch.supervised[:, 1:] = losses, counted
    return True
