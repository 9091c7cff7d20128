"""The model that a run trains, seen through its wrappers. Nothing here keeps a model or a weight alive."""

import functools
import re
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from trainwreck.recorder.process import libraries
from trainwreck.recorder.process.libraries import Traits

_RANK_WRAPPERS = {"DistributedDataParallel": "module", "FullyShardedDataParallel": "module"}
_WRAPPERS = {**_RANK_WRAPPERS, "DataParallel": "module", "OptimizedModule": "_orig_mod"}
_WRAPPER_NAMES = re.compile(
    r"_orig_mod\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|^base_model\.model\."
)
_BLOCK = re.compile(r".*?(?:^|\.)\d+(?=\.|$)")
_traits = weakref.WeakKeyDictionary[torch.nn.Module, Traits]()  # asking a library is slow


def unwrap(module: torch.nn.Module) -> tuple[torch.nn.Module, list[str]]:
    """The model inside, and the names of the wrappers around it."""
    wrappers = []
    while wrapper := _wrapper_of(module.__class__, len(libraries.loaded)):
        wrappers.append(wrapper[0])
        module = getattr(module, wrapper[1])
    return module, wrappers


@functools.lru_cache(maxsize=1024)
def _wrapper_of(kind: Any, _libraries: int) -> tuple[str, str] | None:
    known = _WRAPPERS | {name: inner for one in libraries.loaded for name, inner in one.wrappers.items()}
    return next(((cls.__name__, known[cls.__name__]) for cls in kind.__mro__ if cls.__name__ in known), None)


def averages_over_ranks(wrapper: str) -> bool:
    return wrapper in _RANK_WRAPPERS or any(wrapper in library.rank_wrappers for library in libraries.loaded)


def spans_ranks(module: torch.nn.Module) -> bool:
    wrapper = _wrapper_of(module.__class__, len(libraries.loaded))
    return averages_over_ranks(wrapper[0]) if wrapper else hasattr(type(module), "reshard")


def is_compiled(module: torch.nn.Module) -> bool:
    """In whole or in part."""
    return any(
        "_orig_mod" in part._modules
        or part._compiled_call_impl is not None
        or hasattr(vars(part).get("forward", type(part).forward), "_torchdynamo_orig_callable")
        for part in module.modules()
    )


def traits_of(model: torch.nn.Module) -> Traits:
    if model not in _traits:
        _traits[model] = libraries.ask("traits", model) or Traits()
    return _traits[model]


def plain_name(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name)


@functools.lru_cache(maxsize=2**16)
def layer_of(parameter_name: str) -> str:
    """`model.layers.3` for any weight in that block, and the module's name for a weight outside the blocks."""
    block = _BLOCK.match(parameter_name)
    return block.group() if block else parameter_name.rpartition(".")[0] or parameter_name


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def is_sharded(parameter: torch.Tensor) -> bool:
    return (
        hasattr(parameter, "placements")
        or hasattr(parameter, "_fsdp_flattened")
        or libraries.ask("whole_size", parameter) is not None
    )


def weights_in(optimizer: torch.optim.Optimizer) -> list[torch.nn.Parameter]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class TrainedModel:
    """Usually one module. A loop that calls an encoder and then a head has two."""

    def __init__(self, modules: Sequence[torch.nn.Module], shard_copies: int | None = None) -> None:
        self._modules = [weakref.ref(module) for module in modules]
        self.sharded = False
        self.shard_copies = shard_copies  # how many ranks hold each shard, which FSDP1's tensors do not tell
        self._left_out: set[int] = set()
        self._named: list[tuple[str, weakref.ref[torch.nn.Parameter]]] = []
        self.refresh()

    def refresh(self, keep_frozen: bool = False) -> None:
        """What is looked up here would take a large model several milliseconds at each use.

        With `keep_frozen`, a parameter that has trained stays, since a loop may train its layers in turn.
        """
        kept = {id(weight) for _, weight in self.trainable()} if keep_frozen else set()
        found: dict[int, tuple[str, torch.nn.Parameter]] = {}
        self._frozen: list[weakref.ref[torch.nn.Parameter]] = []
        for prefix, module in self._prefixed():
            for name, parameter in module.named_parameters(prefix):
                if id(parameter) in self._left_out:
                    pass
                elif parameter.requires_grad or id(parameter) in kept:
                    found.setdefault(id(parameter), (plain_name(name), parameter))
                else:
                    self._frozen.append(weakref.ref(parameter))
                self.sharded = self.sharded or is_sharded(parameter) or "_flat_param" in name
        parts = [part for prefix, module in self._prefixed() for part in module.named_modules(prefix=prefix)]
        self._with_buffers = [(name, weakref.ref(part)) for name, part in parts if len(part._buffers)]
        # Between its forward and backward pass, FSDP2 shows whole weights.
        self.sharded |= any(hasattr(kind, "reshard") for kind in {type(part) for _, part in parts})
        self._named = [(name, weakref.ref(weight)) for name, weight in found.values()]

    def has_unfrozen(self) -> bool:
        """Whether a parameter has begun to require a gradient since the last `refresh`. FSDP switches that itself."""
        return not self.sharded and any(getattr(one(), "requires_grad", False) for one in self._frozen)

    def _prefixed(self) -> list[tuple[str, torch.nn.Module]]:
        modules = self.modules
        return [
            (f"{type(one).__name__}{at}" if len(modules) > 1 else "", one) for at, one in enumerate(modules)
        ]

    def named_modules(self) -> list[tuple[str, torch.nn.Module]]:
        parts = (part for prefix, module in self._prefixed() for part in module.named_modules(prefix=prefix))
        return [(plain_name(f"{name}.").removesuffix("."), part) for name, part in parts]

    def named_parameters(self) -> list[tuple[str, torch.nn.Parameter]]:
        """Frozen ones too, but not those that another run trains."""
        named = (one for prefix, module in self._prefixed() for one in module.named_parameters(prefix))
        found = {id(one): (plain_name(name), one) for name, one in named if id(one) not in self._left_out}
        return list(found.values())

    def named_buffers(self) -> list[tuple[str, torch.Tensor]]:
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for prefix, reference in self._with_buffers:
            for name, buffer in () if (part := reference()) is None else part.named_buffers(prefix, False):
                found.setdefault(id(buffer), (plain_name(name), buffer))
        return list(found.values())

    def leave_out(self, weights: Collection[int]) -> None:
        """By their `id`: weights that another run trains."""
        self._left_out |= set(weights)
        self._named = [(name, weight) for name, weight in self._named if id(weight()) not in self._left_out]

    @property
    def modules(self) -> list[torch.nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    @property
    def model(self) -> Any:
        return next(iter(self.modules), None)

    @property
    def trainable_names(self) -> list[str]:
        """They outlast the model."""
        return [name for name, _ in self._named]

    def middle_weight(self) -> torch.nn.Parameter | None:
        return self._named[len(self._named) // 2][1]() if self._named else None

    def trainable(
        self, choose: Callable[[list[Any]], list[Any]] = list
    ) -> list[tuple[str, torch.nn.Parameter]]:
        chosen = choose(self._named)
        return [(name, weight) for name, reference in chosen if (weight := reference()) is not None]


def trained_model_of(called: Sequence[torch.nn.Module]) -> TrainedModel:
    """Of modules as they were called, wrappers and all."""
    parts = (part for module in called for part in module.modules())
    fsdp = next((part for part in parts if hasattr(part, "sharding_strategy") and spans_ranks(part)), None)
    copies = None
    if fsdp is not None:
        shards = 1 if fsdp.sharding_strategy.name == "NO_SHARD" else fsdp.process_group.size()
        copies = torch.distributed.get_world_size() // shards
    return TrainedModel(list(dict.fromkeys(unwrap(module)[0] for module in called)), copies)
