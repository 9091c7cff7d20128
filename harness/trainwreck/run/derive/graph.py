"""A recorded graph, linked up so that it can be walked."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from trainwreck.run.records.graph import Graph, Node

REARRANGING = re.compile("View|UnsafeView|Reshape|Transpose|Permute|Clone|ToCopy|Slice|Squeeze|Select|Alias")
# Anything else is a layer of the model, or a criterion.
_ARITHMETIC = re.compile(
    "(Add|Sub|Mul|Div|Neg|Sum|Mean|Pow|Abs|Sqrt|Minimum|Maximum|ToCopy|Clone|View|Squeeze|Where)Backward"
)
FORMULA_NODES = 48


@dataclass(eq=False)
class Tensor:
    node: Node
    inputs: list["Tensor | None"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.node.operation

    @property
    def shape(self) -> list[int]:
        return self.node.shape

    @property
    def first(self) -> "Tensor | None":
        return self.inputs[0] if self.inputs else None

    def made_by(self, *operations: str) -> bool:
        return self.name.startswith(operations)

    def attribute(self, name: str) -> float | None:
        return (self.node.attributes or {}).get(name)

    def below(self, stop: Callable[["Tensor"], object] = lambda _: False) -> list["Tensor"]:
        """Itself and all that it is computed from, nearest first, leaving out those at which `stop` holds."""
        found = [] if stop(self) else [self]
        met = {self, None}
        for tensor in found:
            found += [one for one in dict.fromkeys(tensor.inputs) if one not in met and one and not stop(one)]
            met.update(tensor.inputs)
        return found

    def source(self) -> "Tensor | None":
        """What computed its first input, past the operations that only move values about."""
        return next((one for one in self.first_inputs() if not REARRANGING.match(one.name)), None)

    def first_inputs(self) -> list["Tensor"]:
        chain = [self]
        while (following := chain[-1].first) and following not in chain:
            chain.append(following)
        return chain[1:]


def loss_of(graph: Graph) -> Tensor:
    tensors = [Tensor(node) for node in graph.nodes]
    for tensor in tensors:
        tensor.inputs = [None if index is None else tensors[index] for index in tensor.node.inputs or ()]
    return tensors[0]


def is_a_models_output(tensor: Tensor) -> bool:
    """A scalar one is the model's own loss, whose formula is followed too."""
    return bool(tensor.node.is_output and tensor.shape)


def formula_of(loss: Tensor) -> list[Tensor]:
    return loss.below(lambda one: not _ARITHMETIC.match(one.name) or is_a_models_output(one))[:FORMULA_NODES]


def criteria_of(loss: Tensor) -> list[Tensor]:
    """Where the loss's arithmetic begins: criteria such as a cross-entropy, and a model's outputs."""
    formula = formula_of(loss)
    operands = dict.fromkeys([loss, *(one for tensor in formula for one in tensor.inputs)])
    return [one for one in operands if one and one not in formula]
