"""Gives a model other attributes for the length of a probe: aliases of its weights, and shallow copies of the rest.

Stock modules keep their state there, as batch norm, dynamic RoPE and bitsandbytes' layers do, so a probe of them
leaves none. Other code can keep state anywhere, and nothing here looks for it.
"""

from collections import OrderedDict
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import Module, Parameter

from trainwreck.recorder.probes.operations import tensors_in
from trainwreck.recorder.probes.stock import HOOKS, is_a_librarys

_COPIED_ELEMENTS = 2**13  # enough for running statistics; larger buffers are mostly tables and masks
_HELPER_DEPTH = 2  # a config, and the configs in it


class StandIns:
    def __init__(
        self, modules: list[Module], learning: Collection[int], with_script_hooks: bool, restore: ExitStack
    ) -> None:
        """The weights whose `id` is in `learning` take gradients. Closing `restore` gives the real attributes back."""
        self.aliases: dict[int, torch.Tensor] = {}  # by the `id` of the real weight
        self.copies: set[int] = set()  # storages that may be written to
        self.shared: set[int] = set()  # storages of the real model and its inputs
        self._learning, self._restore = learning, restore
        self._swapped: set[int] = set()
        for module in modules:
            attributes = self._swap(module, _HELPER_DEPTH)
            weights, buffers = attributes["_parameters"].items(), attributes["_buffers"].items()
            attributes["_parameters"] = {name: self._alias(weight) for name, weight in weights}
            attributes["_buffers"] = {name: self._for(buffer, 0) for name, buffer in buffers}
            for kind in () if with_script_hooks else HOOKS:
                hooks = attributes[kind].items()
                attributes[kind] = OrderedDict((key, hook) for key, hook in hooks if is_a_librarys(hook))

    def share(self, tensor: torch.Tensor) -> torch.Tensor:
        self.shared.update(one.untyped_storage()._cdata for one in tensors_in([tensor]))
        return tensor

    def _swap(self, owner: object, depth: int) -> dict[str, Any]:
        self._swapped.add(id(owner))
        real = vars(owner)
        attributes = {name: self._for(value, depth) for name, value in real.items()}
        self._restore.callback(object.__setattr__, owner, "__dict__", real)
        object.__setattr__(owner, "__dict__", attributes)
        return attributes

    def _for(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in (list, dict, set, OrderedDict):
            return value.copy()
        if kind is torch.Tensor and tensors_in([value]):
            if value.numel() > _COPIED_ELEMENTS:
                return self.share(value.data)
            value = value.data.clone()
            self.copies.add(value.untyped_storage()._cdata)
        elif depth and _is_a_helper(value) and id(value) not in self._swapped:
            self._swap(value, depth - 1)
        return value

    def _alias(self, weight: torch.Tensor | None) -> torch.Tensor | None:
        """It shares the values, and no gradient, hook, reducer or version counter."""
        if weight is None or id(weight) in self.aliases:
            return self.aliases.get(id(weight))
        learns = id(weight) in self._learning
        if type(weight) is Parameter or not issubclass(type(weight), Parameter):
            alias = Parameter(weight.data, learns) if isinstance(weight, Parameter) else weight.detach()
        else:  # bitsandbytes repacks its weights, and keeps their scales on them
            alias = torch.Tensor._make_subclass(type(weight), weight.data, learns)
            vars(alias).update({name: self._for(one, _HELPER_DEPTH) for name, one in vars(weight).items()})
        self.aliases[id(weight)] = self.share(alias)
        return alias


def _is_a_helper(value: object) -> bool:
    """A library's plain object, such as a config, a cache or a quantization state."""
    kind = type(value)
    is_plain = not callable(value) and not issubclass(kind, torch.Tensor | dict)
    return is_plain and is_a_librarys(kind) and any("__dict__" in vars(base) for base in kind.__mro__)
