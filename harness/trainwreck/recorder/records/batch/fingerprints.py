"""What each sample holds, in a form that does not depend on its batch, its padding or its rank."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from trainwreck.recorder.batches.batch import HostBatch, Samples
from trainwreck.recorder.batches.tensors import Fed
from trainwreck.recorder.records.batch.contents import VALUES_OF_A_ROW, has_rows, some_of_each_row
from trainwreck.recorder.tensors.transfer import Fetched
from trainwreck.run import format
from trainwreck.run.measurements.fingerprints import PROJECTIONS
from trainwreck.run.tokens import Grid

_OUTPUT_NAMES = ("logits", "0", "1", "sample", "sentence_embedding")
_SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], (VALUES_OF_A_ROW, PROJECTIONS))
_SIGNS[:, 0] = 1  # so that a change to every value of a narrow row cannot cancel out


class RowValues(NamedTuple):
    inputs: Fetched | None = None
    outputs: Fetched | None = None


def row_values(
    fed: Fed | None, given: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor]
) -> RowValues:
    """Of a call's largest input, where it has no tokens, and of its output, where padding cannot change that."""
    if fed is not None and fed.shape[0] > format.MAX_SEQUENCES:
        return RowValues()
    inputs = [
        one for one in given.values() if fed and not fed.ids and _has_floats(one) and len(one) == fed.shape[0]
    ]
    output = next(filter(_has_floats, map(outputs.get, _OUTPUT_NAMES)), None)
    return RowValues(
        some_of_each_row(max(inputs, key=torch.numel)) if inputs else None,
        None if output is None or _may_hold_padding(output, fed) else some_of_each_row(output),
    )


def fingerprints_of(batch: HostBatch, samples: Samples, values: RowValues, keep_text: bool) -> dict[str, Any]:
    """The lists of `SamplePrints`. Without `keep_text`, a label cannot be worked out from them."""
    count, has_tokens = len(samples.figures), bool(len(samples.tokens))
    tokens = np.split(samples.tokens, np.cumsum(samples.figures["length"])[:-1]) if count else []
    labelled = zip(tokens, _labels(batch, samples), strict=True)
    targets = [_hash(part["id"], part["supervised"], labels) for part, labels in labelled]
    further = samples.answers.get("end_label") or samples.answers.get("labels")
    return {
        "tokens": [_hash(part["id"]) for part in tokens] if has_tokens else None,
        "targets": targets if has_tokens or keep_text else None,
        "inputs": _projected(values.inputs, count),
        "outputs": _projected(values.outputs, count),
        "further_targets": [_hash(np.array(one)) for one in further] if further and keep_text else None,
    }


def _has_floats(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_floating_point() and has_rows(tensor)


def _may_hold_padding(output: torch.Tensor, fed: Fed | None) -> bool:
    """An output for each position, and not for each sequence."""
    if fed is None or fed.ids is None or output.ndim == 1:
        return False
    return output.ndim > 2 or output.shape[1] in (fed.shape[1], fed.shape[1] - 1)


def _projected(values: Fetched | None, samples: int) -> list[list[float]] | None:
    if values is None or values.shape[0] != samples:
        return None
    with np.errstate(all="ignore"):
        sums = (values.value[:, :, None] * _SIGNS[: values.shape[1]]).sum(1)
    return [[float(f"{value:.9g}") for value in row] for row in sums.tolist()]


def _labels(batch: HostBatch, samples: Samples) -> list[Grid]:
    """For each sample, what its tokens do not tell of its target: a class, a number, or labels of their own."""
    count, labels, nothing = len(samples.figures), batch.labels, np.zeros(0)
    for name in ("label", "target"):
        if name in samples.answers:
            return [np.array([answer], np.float32) for answer in samples.answers[name]]
    if labels is None or batch.has_target:
        return [nothing] * count
    if labels.shape != batch.ids.shape or batch.supervised is None:
        return [row.ravel() for row in labels] if labels.ndim and len(labels) == count else [nothing] * count
    if len(batch.bounds()) != count:
        return [nothing] * count
    own = np.where(batch.supervised & (labels != batch.ids), labels, -1)
    parts = [own[sequence, start:end] for sequence, start, end in batch.bounds()]
    return [part if (part != -1).any() else nothing for part in parts]


def _hash(*arrays: Grid) -> int:
    content = b"".join(array.astype("<f8").tobytes() for array in arrays)
    return int.from_bytes(hashlib.blake2s(content, digest_size=4).digest())
