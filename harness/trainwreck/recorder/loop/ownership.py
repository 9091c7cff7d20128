"""Works out which modules and weights a plain loop's run trains, and what to call it."""

import sys
from collections.abc import Sequence

import torch
from torch.nn.parameter import is_lazy

from trainwreck.recorder.loop.trained_model import TrainedModel, unwrap
from trainwreck.recorder.process import libraries
from trainwreck.recorder.tensors.graph import nodes_below

_GRAPH_NODES = 100_000


class LooseWeights(torch.nn.Module):
    """Stands in for a model that was never called as a module, as in a loop that is compiled whole."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        for number, weight in enumerate(weights):
            self._parameters[f"parameter_{number}"] = weight


def weights_behind(loss: torch.Tensor) -> list[torch.Tensor]:
    nodes = nodes_below(loss, _GRAPH_NODES) if isinstance(loss, torch.Tensor) else ()
    return [node.variable for node in nodes if hasattr(node, "variable")]


def reaches_a_parameter(loss: torch.Tensor) -> bool:
    nodes = nodes_below(loss, _GRAPH_NODES) if isinstance(loss, torch.Tensor) else ()
    return any(isinstance(getattr(node, "variable", None), torch.nn.Parameter) for node in nodes)


def trained_modules(
    behind_the_loss: Sequence[torch.nn.Module],
    called: Sequence[torch.nn.Module],
    whole: torch.nn.Module | None,
    held: set[int],
) -> list[torch.nn.Module]:
    """The one with the most of the optimizer's weights comes first. `held` are their `id`s, where it is known.

    `whole` is the module that the user or a library named, which serves where the calls show only parts of it.
    """

    def share(module: torch.nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters() if id(weight) in held)

    def is_learning(module: torch.nn.Module) -> bool:
        # A teacher or a perceptual loss is frozen, or at least in evaluation mode.
        return any(weight.requires_grad for weight in module.parameters()) and (module.training or not held)

    found = [module for module in dict.fromkeys([*behind_the_loss, *called]) if share(module)]
    found.sort(key=share, reverse=True)
    found += [module for module in behind_the_loss if module not in found and is_learning(module)]
    covered = {id(weight) for module in found for weight in module.parameters()}
    if whole is not None and any(id(weight) in held - covered for weight in whole.parameters()):
        return [whole]
    # One that the loop also calls by itself is already inside another.
    inner = {part for module in found for part in module.modules() if part is not module}
    return [module for module in found if module not in inner] or list(behind_the_loss)


def name_of(trained_model: TrainedModel, whole: torch.nn.Module | None, held: set[int]) -> str:
    model = trained_model.model
    if whole is not None:
        mine = [(name, part) for name, part in whole.named_children() if _holds_any(part, held)]
        others_train = any(weight.requires_grad and id(weight) not in held for weight in whole.parameters())
        if held and others_train and len(mine) == 1:
            return f"{type(whole).__name__}.{mine[0][0]}"
    if isinstance(model, LooseWeights):
        model = whole
    if model is None:
        return "weights outside any module"
    name = libraries.ask("name_of", model) or type(model).__name__
    if not type(model).__module__.startswith("torch.nn."):
        return name
    # A container's class says nothing, and a GAN may have two.
    variables = vars(sys.modules["__main__"]).copy().items()
    modules = ((key, value) for key, value in variables if issubclass(type(value), torch.nn.Module))
    variable = next((key for key, value in modules if unwrap(value)[0] is model and key[0] != "_"), None)
    size = sum(weight.numel() for _, weight in trained_model.named_parameters() if not is_lazy(weight))
    return f"{variable} ({name})" if variable else f"{name} with {size:,} parameters"


def _holds_any(module: torch.nn.Module, held: set[int]) -> bool:
    return any(id(weight) in held for weight in module.parameters())
