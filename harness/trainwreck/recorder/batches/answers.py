"""The target and the prediction of each sample, where the loss is not a sum over tokens.

Each reader sets its tensors aside, and returns what lays them over the batch once they are on the host.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.batches.batch import HostBatch, Reading
from trainwreck.recorder.batches.tensors import Fed, named_tensors
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run import format

MOST_FLAGS, MOST_LABELS = 2**18, 64  # of a multi-label batch, and of one of its samples


def at_the_targets(log_probs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """A target that is out of range would stop the whole device."""
    return log_probs.detach().gather(1, targets.clamp(0, log_probs.shape[1] - 1).unsqueeze(1))


def of_classes(log_probs: torch.Tensor, targets: torch.Tensor, ignored: int) -> Reading:
    picked, labels, predictions = _fetch_classes(log_probs, targets)

    def lay_over(batch: HostBatch) -> None:
        _set(batch, label=labels, prediction=predictions)
        set_classes(picked, labels, ignored, batch)

    return lay_over


def set_classes(log_probs: Fetched, targets: Fetched, ignored: int, batch: HostBatch) -> None:
    kept = format.kept_sequences(len(batch.ids))
    batch.classes = targets.value.ravel()[:kept]
    batch.sequence_loss = np.where(batch.classes != ignored, -log_probs.value.ravel()[:kept], 0)


def of_spans(fed: Fed, given: tuple[Any, ...], outputs: Mapping[str, torch.Tensor]) -> Reading | None:
    """Of extractive question answering, whose loss is the mean of two cross-entropies over the positions."""
    if "start_logits" not in outputs or "end_logits" not in outputs or fed.ids is None:
        return None
    ends, inputs = [], named_tensors(given)
    for end in ("start", "end"):
        logits, positions = outputs[f"{end}_logits"], inputs.get(f"{end}_positions")
        if positions is None or positions.numel() != fed.shape[0] or list(logits.shape) != fed.shape:
            return None
        positions = positions.flatten().to(logits.device, torch.int64, non_blocking=True)
        ends.append(_fetch_classes(logits.detach().float().log_softmax(1), positions))
    return partial(_set_spans, ends)


def _set_spans(ends: list[tuple[Fetched, Fetched, Fetched]], batch: HostBatch) -> None:
    """The positions count from a sample's first token. One beyond the sequence is left out of the loss."""
    batch.classes = ends[0][1].value
    first = batch.real[: len(batch.classes)].argmax(1)
    losses = [np.where(labels.value < batch.shape[1], -picked.value.ravel(), 0) for picked, labels, _ in ends]
    batch.sequence_loss = np.mean(losses, axis=0)
    batch.answers = {
        prefix + name: (positions.value - first).tolist()
        for prefix, (_, *both) in zip(("", "end_"), ends, strict=True)
        for name, positions in zip(("label", "prediction"), both, strict=True)
    }


def of_numbers(fed: Fed, outputs: torch.Tensor, targets: torch.Tensor, criterion: str) -> Reading | None:
    """One number for each sample, or a flag for each of its classes."""
    if outputs.numel() == targets.numel() == fed.shape[0]:
        target, output = (fetch(_of_kept_sequences(one.flatten())) for one in (targets, outputs))
        return partial(_set, target=target, output=output)
    has_a_row_each = targets.ndim == 2 and len(targets) == fed.shape[0] and outputs.shape == targets.shape
    # With a flag for each token or pixel, it is a tagger's loss or an autoencoder's.
    if not criterion.startswith("Binary") or not has_a_row_each or targets.numel() == math.prod(fed.shape):
        return None
    targets, outputs = _of_kept_sequences(targets), _of_kept_sequences(outputs)
    if targets.numel() > MOST_FLAGS:
        return None
    chosen = outputs > (0 if "WithLogits" in criterion else 0.5)
    return partial(_set_several_classes, fetch(targets > 0.5, is_ours=True), fetch(chosen, is_ours=True))


def _set_several_classes(targets: Fetched, chosen: Fetched, batch: HostBatch) -> None:
    if targets.value.sum(1).max() <= MOST_LABELS:
        batch.answers = {
            name: [row.nonzero()[0][:MOST_LABELS].tolist() for row in flags.value]
            for name, flags in (("labels", targets), ("predictions", chosen))
        }


def of_pairs(margins: torch.Tensor) -> Reading:
    return partial(_set_pairs, fetch(margins))


def _set_pairs(margins: Fetched, batch: HostBatch) -> None:
    batch.sequence_loss = np.tile(np.logaddexp(0, -margins.value.ravel()), 2)
    pairs = margins.value.size
    batch.answers = {
        "pair": [*range(pairs), *range(pairs)],
        "chosen": [1.0] * pairs + [0.0] * pairs,
        "margin": margins.value.ravel().tolist() * 2,
    }


def _fetch_classes(log_probs: torch.Tensor, targets: torch.Tensor) -> tuple[Fetched, Fetched, Fetched]:
    """The targets' log-probabilities, the targets, and the likeliest classes."""
    log_probs, targets = _of_kept_sequences(log_probs), _of_kept_sequences(targets)
    picked, likeliest = at_the_targets(log_probs, targets), log_probs.argmax(1)
    return fetch(picked, is_ours=True), fetch(targets), fetch(likeliest, is_ours=True)


def _set(batch: HostBatch, **answers: Fetched) -> None:
    batch.answers = {name: values.value.ravel().tolist() for name, values in answers.items()}


def _of_kept_sequences(per_sequence: torch.Tensor) -> torch.Tensor:
    return per_sequence.detach()[: format.kept_sequences(len(per_sequence))]
