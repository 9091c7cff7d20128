"""Each token's loss, taken from what the forward pass already computed wherever that is possible.

Each reader sets its tensors aside, and returns what lays them over the batch once they are on the host.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainwreck.recorder.batches import answers
from trainwreck.recorder.batches.batch import HostBatch, Reading
from trainwreck.recorder.batches.tensors import Fed, token_ids
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.recorder.tensors.graph import ignored_index, nodes_below
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run.tokens import IGNORED

_SEARCHED_NODES = 48
_ON_NUMBERS = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy")
_LOGITS_AT_ONCE = 2**24
_MIN_PARTS = 8  # so that a part's copies are smaller than the gradient of the logits, which is still to come


def mark_supervised(batch: HostBatch, causal: bool) -> None:
    """What the labels say, until a measured loss says better."""
    labels = batch.labels
    if labels is not None and (batch.has_target or labels.shape == batch.ids.shape):
        batch.supervised = labels != IGNORED
        if causal and not batch.has_target:
            batch.supervised[:, :1] = False


def from_log_probs(fed: Fed, outputs: Mapping[str, torch.Tensor]) -> Reading | None:
    """A fused head may return each next token's log-probability, and build no logits."""
    if "log_probs" not in outputs or "label_mask" not in outputs or fed.ids is None:
        return None
    width = fed.shape[1] - 1  # prompt tuning puts virtual tokens in front
    log_probs, counted = fetch(outputs["log_probs"]), fetch(outputs["label_mask"])
    return lambda batch: set_shifted(batch, -log_probs.value[:, -width:], counted.value[:, -width:])


def from_graph(fed: Fed, loss: torch.Tensor) -> Reading | None:
    """A cross-entropy's autograd node holds the log-probabilities and targets, and a DPO loss's its margins."""
    sigmoids, numbers = [], None
    for node in nodes_below(loss, _SEARCHED_NODES):
        name = node.name()
        if name.startswith("NllLoss") and (targets := saved_tensors.read(node, "target")) is not None:
            log_probs = saved_tensors.read(node, "self")
            if log_probs is not None and log_probs.ndim > 1 and _fits(fed, targets.numel()):
                if targets.numel() == fed.shape[0]:
                    return answers.of_classes(log_probs, targets, ignored_index(node))
                picked = answers.at_the_targets(log_probs, targets)
                picked, targets = (_without_virtual_tokens(fed, one) for one in (picked, targets))
                return partial(_align, fetch(picked, is_ours=True), fetch(targets), ignored_index(node))
        elif name.startswith(_ON_NUMBERS) and (targets := saved_tensors.read(node, "target")) is not None:
            if numbers is None and (outputs := saved_tensors.read(node, "self")) is not None:
                numbers = answers.of_numbers(fed, outputs, targets, name)
        elif name.startswith("LogSigmoid"):
            sigmoids.append(node)
    # With label smoothing, a second one has the margins turned round.
    first = min(sigmoids, key=lambda node: node._sequence_nr(), default=None)
    margins = saved_tensors.read(first, "self") if first else None
    if margins is not None and 2 * margins.numel() == fed.shape[0]:
        return answers.of_pairs(margins)
    return numbers


def from_logits(
    fed: Fed, given: Mapping[str, Any], labels: torch.Tensor | None, logits: torch.Tensor | None, causal: bool
) -> Reading | None:
    """The costly way, for a loss that is compiled, smoothed or gathered from several devices."""
    if (
        labels is None
        or logits is None
        or logits.shape[:-1] != labels.shape
        or not _fits(fed, labels.numel())
    ):
        return None
    labels, ids = labels.to(logits.device, torch.int64, non_blocking=True), token_ids(given)
    if ids is not None and ids.shape == labels.shape:
        shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        # Labels that repeat the inputs can only be meant for the next position.
        repeated = ((labels == ids.to(labels.device, non_blocking=True)) | (labels == IGNORED)).all()
        labels = shifted if causal else torch.where(repeated, shifted, labels)
    targets = labels.flatten()
    rows = max(min(_LOGITS_AT_ONCE // logits.shape[-1], len(targets) // _MIN_PARTS), 1)
    parts = zip(logits.detach().flatten(0, -2).split(rows), targets.split(rows), strict=True)
    picked = [answers.at_the_targets(part.float().log_softmax(1), wanted) for part, wanted in parts]
    return partial(_align, fetch(torch.cat(picked), is_ours=True), fetch(targets), IGNORED)


def _fits(fed: Fed, losses: int) -> bool:
    """Whether there is one for each sequence, or for each of its positions."""
    width, rest = divmod(losses, fed.shape[0])
    widths = {1, *((fed.shape[1], fed.shape[1] - 1) if fed.ids else ())}
    if fed.labels is not None:
        widths.add(fed.labels.shape[-1])
    return not rest and (width == 1 or width - fed.virtual_tokens in widths)


def _without_virtual_tokens(fed: Fed, per_position: torch.Tensor) -> torch.Tensor:
    if not fed.virtual_tokens:
        return per_position
    return per_position.reshape(fed.shape[0], -1)[:, fed.virtual_tokens :]


def _align(log_probs: Fetched, fetched_targets: Fetched, ignored: int, batch: HostBatch) -> None:
    """Lay a flat list of losses over the batch, each on the token that was predicted."""
    sequences = len(batch.ids)
    losses, targets = -log_probs.value.reshape(sequences, -1), fetched_targets.value.reshape(sequences, -1)
    counted = targets != ignored
    wanted = batch.labels if batch.has_target and batch.labels is not None else batch.ids
    if losses.shape == wanted.shape:
        if not batch.has_target and _predicts_next(batch, targets, counted):
            set_shifted(batch, losses[:, :-1], counted[:, :-1])
        else:
            batch.token_loss, batch.supervised = losses, counted
            batch.token_labels = (
                targets if not batch.has_target and (targets != wanted)[counted].any() else None
            )
    elif losses.shape[1] == 1:
        answers.set_classes(log_probs, fetched_targets, ignored, batch)
    elif not batch.has_target:
        set_shifted(batch, losses, counted)


def _predicts_next(batch: HostBatch, targets: NDArray[Any], counted: NDArray[Any]) -> bool:
    labels = batch.labels
    if labels is not None and labels.shape == targets.shape and (targets[:, :-1] == labels[:, 1:]).all():
        return True
    return bool(np.all((targets[:, :-1] == batch.ids[:, 1:]) | ~counted[:, :-1]))


def set_shifted(batch: HostBatch, losses: NDArray[Any], counted: NDArray[Any]) -> None:
    if losses.shape == (len(batch.ids), batch.ids.shape[1] - 1):
        batch.token_loss, batch.supervised = (
            np.zeros(batch.ids.shape, np.float32),
            np.zeros(batch.ids.shape, bool),
        )
        batch.token_loss[:, 1:], batch.supervised[:, 1:] = losses, counted
        batch.is_batch_first = True  # the targets are shifted along the second axis
