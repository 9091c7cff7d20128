"""Reads the autograd graph between a loss and the outputs of a model."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from trainwreck.run.derive.graph import FORMULA_NODES

_MARK = "trainwreck"
_LOSS_NODES = 300  # a loss of more operations than this is not followed to its end


def nodes_below(
    tensor: torch.Tensor, limit: int, stop: Callable[[torch.autograd.graph.Node, int], bool] | None = None
) -> Iterator[torch.autograd.graph.Node]:
    """Breadth first, not going past an edge at which `stop(node, output_number)` holds."""
    edges, seen = [(tensor.grad_fn, tensor.output_nr)], set()
    for node, number in edges:
        if node is None or (stop and stop(node, number)) or node in seen:
            continue
        seen.add(node)
        yield node
        if len(seen) >= limit:
            return
        edges.extend(node.next_functions)


def mark_outputs(outputs: Mapping[str, torch.Tensor], call: Hashable) -> None:
    """Label the outputs' nodes, so that a loss can be traced to its forward call without keeping it alive."""
    for name, tensor in islice(outputs.items(), 16):
        if tensor.grad_fn is not None:
            tensor.grad_fn.metadata.setdefault(_MARK, {})[tensor.output_nr] = (call, name)


@dataclass
class LossInputs:
    outputs: set[tuple[Hashable, str]]  # the marked outputs that the loss is computed from
    complete: bool  # nothing else that is trained feeds the loss


def loss_inputs(loss: torch.Tensor) -> LossInputs:
    reached = set()

    def is_output(node: torch.autograd.graph.Node, number: int) -> bool:
        mark = node.metadata.get(_MARK, {}).get(number)
        if mark is not None:
            reached.add(mark)
        return mark is not None

    between = list(nodes_below(loss, _LOSS_NODES, is_output))
    return LossInputs(
        reached, len(between) < _LOSS_NODES and not any(hasattr(n, "variable") for n in between)
    )


def ignored_index(node: torch.autograd.graph.Node) -> int:
    """Of a cross-entropy's node, which gives a negative number as unsigned."""
    index = node._saved_ignore_index
    return index - 2**64 if index >= 2**63 else index


def is_an_output(node: torch.autograd.graph.Node, number: int) -> bool:
    return number in node.metadata.get(_MARK, {})


def shape_at(node: torch.autograd.graph.Node, number: int) -> list[int]:
    """Of the tensor that a node made in the forward pass."""
    return shape_of(node._input_metadata[number])


def shape_of(metadata: Any) -> list[int]:
    return [] if metadata.is_nested_tensor else list(map(int, metadata.shape))


def nearest(loss: torch.Tensor, *operations: str) -> list[torch.autograd.graph.Node]:
    """The nodes of these operations, among those nearest to the loss."""
    nodes = nodes_below(loss, FORMULA_NODES) if getattr(loss, "grad_fn", None) else ()
    return [node for node in nodes if node.name().startswith(operations)]


def axis_of(node: torch.autograd.graph.Node) -> int:
    """Of a softmax, whose node gives a negative number as unsigned."""
    return (node._saved_dim + 2**63) % 2**64 - 2**63
