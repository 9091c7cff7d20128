"""Reads one node of an autograd graph: its arguments, and a summary of a criterion's targets."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from trainwreck.recorder.process.guard import CannotSee, Guard
from trainwreck.recorder.records.graph.constants import MARK
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.recorder.tensors.graph import axis_of, is_an_output, shape_of
from trainwreck.recorder.tensors.transfer import Fetched, fetch, fetch_some
from trainwreck.run.records.graph import Node

SAMPLED_TARGETS = 4096
WITH_TARGETS = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropyWith")
Attributes = dict[str, Fetched | float | Callable[[], float]]
Edge = tuple[torch.autograd.graph.Node, int]  # a node, and which of its results


def reader_of(
    edge: Edge, inputs: list[int | None] | None, found: Attributes, guard: Guard
) -> Callable[[], Node]:
    """The backward pass may still add to the attributes that were `found`."""
    node, number = edge
    name, made = node.name(), node._input_metadata[number]
    known = Node(
        operation=name,
        shape=shape_of(made),
        dtype=None if made.dtype == torch.float32 else str(made.dtype).removeprefix("torch."),
        inputs=inputs,
        is_output=is_an_output(node, number) or None,
        is_parameter=hasattr(node, "variable") or None,
    )
    found |= guard("loss-operands", _attributes_of, node, name) or {}
    targets = saved_tensors.read(node, "target") if name.startswith(WITH_TARGETS) else None
    sample = fetch_some(targets, SAMPLED_TARGETS) if targets is not None and targets.numel() else None
    constant = node.metadata.get(MARK) if name.startswith("Add") else None

    def read() -> Node:
        if not (found or sample or constant):
            return known
        attributes = {key: float(one() if callable(one) else one) for key, one in found.items()}
        return replace(
            known, attributes=attributes or None, targets=_deciles(sample), constant=constant and constant()
        )

    return read


def _attributes_of(node: torch.autograd.graph.Node, name: str) -> Attributes:
    if name.startswith(("LogSoftmax", "Softmax")):
        return {"dim": axis_of(node)}
    if name.startswith(("NllLoss", *WITH_TARGETS)):
        return {"reduction": node._saved_reduction}
    if name == "PowBackward0" and isinstance(exponent := node._saved_exponent, int | float):
        return {"exponent": exponent}
    if name == "MulBackward0" and sum(source is not None for source, _ in node.next_functions) == 1:
        factor = saved_tensors.read(node, "other" if node.next_functions[0][0] is not None else "self")
        return {} if factor is None else {"factor_size": factor.numel()}
    if name.startswith(("CudnnCtcLoss", "MiopenCtcLoss")):
        raise CannotSee("cuDNN's CTC loss does not keep its targets", "Pass the targets as torch.long.")
    return _of_ctc(node) if name.startswith("CtcLoss") else {}


def _of_ctc(node: torch.autograd.graph.Node) -> Attributes:
    losses, targets = (saved_tensors.read(node, name) for name in ("result0", "targets"))
    if losses is None or targets is None:
        return {}
    rows, labels, lengths = map(fetch, (losses, targets, node._saved_target_lengths))
    blank = node._saved_blank

    def blank_targets() -> float:
        real = labels.value
        if real.ndim == 2:  # padded, and not concatenated
            real = real[np.arange(real.shape[1]) < lengths.value.reshape(-1, 1)]
        return float((real == blank).sum())

    return {
        "rows": losses.numel(),
        "impossible": lambda: float(np.isinf(rows.value).sum()),
        "blank": blank,
        "blank_targets": blank_targets,
    }


def _deciles(sample: Fetched | None) -> list[float] | None:
    if sample is None or not np.isfinite(sample.value).all():
        return None
    return np.quantile(sample.value.astype(np.float64), np.linspace(0, 1, 11)).tolist()
