"""Measures what the run's own backward pass sends through some nodes of the loss, and adds it to their attributes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node

from trainwreck.recorder.process.guard import Guard
from trainwreck.recorder.records.graph.nodes import Attributes, Edge
from trainwreck.recorder.tensors.graph import axis_of, is_an_output, shape_at
from trainwreck.recorder.tensors.transfer import fetch
from trainwreck.run.derive.graph import REARRANGING

_MOST_VALUES = 2**23

Gradients = tuple[Any, ...]  # tensors, or None


def is_a_models_output(node: Node, number: int) -> bool:
    return is_an_output(node, number) and bool(shape_at(node, number))


def follow_a_term(edge: Edge, found: Attributes, guard: Guard) -> None:
    """Of a loss with several terms: what a scalar gets, and what a node hands to a model's output or a parameter."""
    (node, number), is_scalar = edge, not shape_at(*edge)
    sources = {at: one for at, one in enumerate(node.next_functions) if one[0] is not None}
    ends = [at for at, one in sources.items() if is_a_models_output(*one) or hasattr(one[0], "variable")]

    def measure(outgoing: Gradients, incoming: Gradients) -> None:
        if is_scalar and type(received := incoming[number]) is torch.Tensor:
            found["received"] = fetch(received)
        if sent := [one for at in ends if type(one := outgoing[at]) is torch.Tensor and not one.is_sparse]:
            found["sent"] = fetch(torch.linalg.vector_norm(sent[0]), is_ours=True)

    if (ends or is_scalar) and not hasattr(node, "variable"):
        _hook(node, guard, "loss-terms", measure)


def follow_rounding(softmax: Node, found: Attributes, guard: Guard) -> None:
    """Sums the rows of a log-softmax's gradient, where that is rounded to fp16."""
    if (rounding := _first_to_return_fp16(softmax)) is None:
        return
    classes, found["in_fp16"] = shape_at(softmax, 0)[axis_of(softmax)], 1.0

    def enters(_: Gradients, incoming: Gradients) -> None:
        if (rows := _some_rows(incoming[0], classes)) is not None:
            found["target_weight"] = fetch(_magnitudes(rows).max(), is_ours=True)

    def leaves(outgoing: Gradients, _: Gradients) -> None:
        if (rows := _some_rows(outgoing[0], classes)) is not None:
            found["imbalance"] = fetch(rows.sum(-1, dtype=torch.float32).abs().sum(), is_ours=True)
            found["magnitude"] = fetch(_magnitudes(rows).sum(), is_ours=True)

    _hook(softmax, guard, "underflow", enters)
    _hook(rounding, guard, "underflow", leaves)


def _hook(node: Node, guard: Guard, part: str, measure: Callable[[Gradients, Gradients], None]) -> None:
    node.register_hook(lambda *gradients: guard(part, torch.no_grad()(measure), *gradients))


def _first_to_return_fp16(node: Node) -> Node | None:
    """A cast, or the softmax itself: under CUDA's autocast it takes fp16 logits as they are."""
    while True:
        source, number = node.next_functions[0]
        if source is not None and source._input_metadata[number].dtype == torch.float16:
            return node
        if source is None or not REARRANGING.match(source.name()):
            return None
        node = source


def _magnitudes(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows, 1, dim=-1, dtype=torch.promote_types(rows.dtype, torch.float32))


def _some_rows(gradient: Any, classes: int) -> torch.Tensor | None:
    """A view with the classes last. A subclass, such as a DTensor, may hold only a part of each row."""
    if type(gradient) is not torch.Tensor or classes not in gradient.shape or not gradient.numel():
        return None
    axis = max(axis for axis, size in enumerate(gradient.shape) if size == classes)
    rows = gradient.detach().movedim(axis, -1)[None]
    longest = max(range(rows.ndim - 1), key=rows.size)
    # An odd stride does not keep to one position of each sequence.
    return rows.movedim(longest, 0)[:: math.ceil(rows.numel() / _MOST_VALUES) | 1]
