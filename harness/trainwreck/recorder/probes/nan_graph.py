"""Finds roughly where a NaN was made, from the activations that the loss's own graph still holds.

This serves where the batch cannot be run again, or gives no NaN the second time.
"""

from typing import Any

import torch

from trainwreck.recorder.loop.trained_model import TrainedModel, local, plain_name
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.recorder.tensors.graph import is_an_output, nodes_below
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run.derive.graph import FORMULA_NODES, REARRANGING

_NODES = 100_000
_MAY_BE_INFINITE = ("mask", "bias", "logsumexp")


def last_sound_module(loss: torch.Tensor, trained_model: TrainedModel) -> str | None:
    """The last trained module that ran before the first saved activation that is not finite."""
    owners = {
        id(weight): plain_name(name).rpartition(".")[0]
        for module in trained_model.modules
        for name, weight in module.named_parameters()
    }
    nodes = [node for node in nodes_below(loss, _NODES) if not hasattr(node, "variable")]
    latest = None
    for node in sorted(nodes, key=lambda node: node._sequence_nr()):
        saved = _saved_by(node)
        if saved is None:
            return None
        if any(map(_is_spoiled, saved)):
            return latest
        for source, _ in node.next_functions:
            if hasattr(source, "variable"):
                latest = owners.get(id(source.variable))  # FSDP's gathered weights are nobody's
    return None


@torch.no_grad()
def extremes_of_the_targets(loss: torch.Tensor) -> list[Fetched]:
    """Of what the script's loss compares the model's outputs with.

    A subtraction saves neither side. Its result is read instead, which tells as much where the outputs are finite.
    """
    found = []
    for node in nodes_below(loss, FORMULA_NODES, is_an_output):
        saved = saved_tensors.names_saved_by(node.__class__)
        name = (
            "target" if "target" in saved else "self" if "self" in saved and _takes_an_error(node) else None
        )
        values: Any = name and saved_tensors.read(node, name)
        if type(values) is torch.Tensor and values.is_floating_point() and values.numel():
            found.append(fetch(torch.stack(torch.aminmax(values)), is_ours=True))
    return found


def _takes_an_error(node: torch.autograd.graph.Node) -> bool:
    source = node.next_functions[0][0]
    if source is None or source.name() != "SubBackward0":
        return False
    sides = [side for side in source.next_functions if side[0] is not None]
    return len(sides) == 1 and _is_a_plain_output(*sides[0])


def _is_a_plain_output(node: torch.autograd.graph.Node, number: int) -> bool:
    while not is_an_output(node, number) and REARRANGING.match(node.name()):
        node, number = node.next_functions[0]
    return is_an_output(node, number)


def _saved_by(node: torch.autograd.graph.Node) -> list[torch.Tensor | None] | None:
    """None where reading them would recompute a checkpoint."""
    if "Checkpoint" in node.name() or saved_tensors.has_hooks(node):
        return None
    names = saved_tensors.names_saved_by(node.__class__)
    return [
        saved_tensors.read(node, name) for name in names if not any(word in name for word in _MAY_BE_INFINITE)
    ]


def _is_spoiled(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or not value.ndim:
        return False
    value = local(value).detach()
    # FSDP frees the storage of the weights that it has sharded again. Minus infinity is a masked score.
    return value.numel() > 0 and value.untyped_storage().size() > 0 and not bool(value.max() < torch.inf)
