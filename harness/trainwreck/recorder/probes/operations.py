"""What one of torch's operations does with its arguments. A replay asks at every operation, so this must be quick."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from trainwreck.recorder.process.guard import CannotSee

HALF = (torch.float16, torch.bfloat16)
_SCALARS = {int, float, bool}


class Schema:
    def __init__(self, op: torch._ops.OpOverload) -> None:
        if not hasattr(op, "overloadpacket"):
            raise CannotSee(
                f"the model uses {op.name()}, which needs far more memory when it is not compiled"
            )
        if "c10d" in op.namespace:  # one rank replays alone, and would wait for the others for ever
            raise CannotSee(
                "the model talks to other ranks in its forward pass, so one rank cannot run it again"
            )
        reshapes_in_place = torch.Tag.inplace_view in op.tags
        self.name: str = op.overloadpacket.__name__
        self.is_view: bool = op.is_view or "view" in self.name or reshapes_in_place
        self.is_mutable: bool = op._schema.is_mutable and not reshapes_in_place
        self._names = [one.name for one in op._schema.arguments]
        self._written = [
            one.name for one in op._schema.arguments if one.alias_info and one.alias_info.is_write
        ]

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, args, strict=False)) | kwargs

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if self.name.endswith("batch_norm") and self._by_name(args, kwargs).get("training"):
            names = ["running_mean", "running_var"]  # which its schema does not tell
        elif self.is_mutable:
            names = self._written
        else:
            return []
        return tensors_in(map(self._by_name(args, kwargs).get, names))

    def drops_out(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """On a CPU, and inside attention there, dropout fills its mask with `bernoulli_`."""
        if "scaled_dot_product" in self.name:
            return bool(self._by_name(args, kwargs).get("dropout_p"))
        return self.name == "bernoulli_" or (self.name == "native_dropout" and args[2] is not False)


schema_of = functools.cache(Schema)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Those that have a storage, among the values and in their lists."""
    found = []
    for value in values:
        if type(value) in _SCALARS:
            continue
        if type(value) in (list, tuple):
            found += tensors_in(value)
        elif isinstance(value, torch.Tensor) and torch._C._has_storage(value) and not value.is_meta:
            found.append(value)
    return found
