"""Runs a model's operations in float32, whatever its weights are stored in."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from trainwreck.recorder.probes.operations import HALF, schema_of

_WIDENED_AT_ONCE = 2**20  # values of a weight, such as an output head


class InFloat32(TorchDispatchMode):
    """Widens each operand as it is used, so that no second copy of the model is made, and undoes every cast."""

    def __init__(self, half: torch.dtype = torch.bfloat16) -> None:
        """`half` is for the kernels that take nothing wider, such as flash attention."""
        super().__init__()
        self._half, self._restore = half, ExitStack()

    def __enter__(self) -> "InFloat32":
        self._restore.callback(torch.backends.cuda.enable_math_sdp, torch.backends.cuda.math_sdp_enabled())
        torch.backends.cuda.enable_math_sdp(True)  # the script may allow the flash kernel alone
        self._restore.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)  # transformers would tell the user of float32 inputs
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._restore.close()
        super().__exit__(*error)

    def __torch_dispatch__(
        self, op: torch._ops.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, schema = kwargs or {}, schema_of(op)
        writes_half = schema.is_mutable and any(one.dtype in HALF for one in schema.written(args, kwargs))
        if schema.is_view or writes_half:
            return op(*args, **kwargs)
        if schema.name == "embedding":  # it only picks rows from a large table
            return _widened(op(*args, **kwargs))
        if schema.name == "_to_copy" and _only_narrows(args[0], kwargs):
            return args[0].detach()
        try:
            first, *others = results_in_float32(op, args, kwargs)
        except RuntimeError as error:
            # Other classes mean that memory has run out, or that the device has failed.
            if type(error) not in (RuntimeError, NotImplementedError) or schema.is_mutable:
                raise
            args, kwargs = tree_map_only(torch.Tensor, self._narrowed, tree_map(_widened, (args, kwargs)))
            first, others = op(*args, **kwargs), []
        return torch.cat([first, *others], 1) if others else tree_map_only(torch.Tensor, _widened, first)

    def _narrowed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._half) if tensor.dtype == torch.float32 and tensor.ndim > 1 else tensor


def results_in_float32(
    op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[Any]:
    """One result, or some columns at a time of a product with a weight whose float32 copy may not fit."""
    kwargs = tree_map(_widened, kwargs)
    if op not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) or args[-1].dtype not in HALF:
        yield op(*tree_map(_widened, args), **kwargs)
        return
    *bias, left, right = args
    left, step = left.float(), max(_WIDENED_AT_ONCE // max(len(right), 1), 1)
    biases = [one.expand(*one.shape[:-1], right.shape[1]).split(step, -1) for one in bias]
    for *own_bias, columns in zip(*biases, right.split(step, 1), strict=True):
        yield op(*map(_widened, own_bias), left, columns.float(), **kwargs)


def _only_narrows(tensor: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    stays = kwargs.get("device") in (None, tensor.device)
    return tensor.dtype == torch.float32 and kwargs.get("dtype") in HALF and stays


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value
