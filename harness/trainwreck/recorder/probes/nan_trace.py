"""Runs a batch again, watching every module, to find where its first NaN or infinity is made."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainwreck.recorder.batches.tensors import named_tensors
from trainwreck.recorder.calls import Call
from trainwreck.recorder.graph import nodes_below
from trainwreck.recorder.probes.replay import pieces, run_again, sandbox
from trainwreck.recorder.subject import plain_name, unwrap
from trainwreck.run.events.probes import NanOrigin

_OWNER = "trainwreck-module"
_MODULE_NODES = 100_000
# These make infinities on purpose, as masks, or leave memory as they found it.
_FILLS = ("empty", "full", "fill", "scalar_tensor", "where", "resize", "new_")


def trace(call: Call, backward: bool, scale: float) -> NanOrigin | None:
    """The origin of a non-finite value in the forward pass or, if asked, in the backward pass after it."""
    assert call.inputs is not None
    module = call.module()
    model = unwrap(module)[0]
    learning = {id(weight) for weight in model.parameters()}
    for inputs in pieces(module, call.inputs):
        with sandbox(model, learning, all_hooks=True) as aliases:
            with _ForwardTrace(model) as forward:
                outputs = named_tensors(run_again(module, inputs))
            if forward.origin:
                return forward.origin
            output = outputs.get(call.loss_output or "loss")
            if backward and output is not None and (origin := _trace_backward(output, aliases, scale)):
                return origin
    return None


def first_bad_weight(named: list[tuple[str, Any]]) -> NanOrigin | None:
    for name, weight in named:
        if weight.is_floating_point() and not weight.is_meta and not _is_finite(weight):
            return NanOrigin(stage="update", tensor=name, dtype=_dtype_name(weight))
    return None


class _ForwardTrace(TorchDispatchMode):
    """Modules tell where the trouble surfaced, since masks hold harmless infinities. Operations tell why."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.origin: NanOrigin | None = None
        self._model = model
        self._stack: list[
            tuple[str, str, list[dict[str, Any]]]
        ] = []  # name, class, and its operations that went bad
        self._hooks = ExitStack()

    def __enter__(self) -> "_ForwardTrace":
        for name, module in self._model.named_modules():
            label = plain_name(f"{name}.").rstrip(".")
            enter = partial(self._enter_module, label)
            self._hooks.callback(module.register_forward_pre_hook(enter, with_kwargs=True).remove)
            self._hooks.callback(module.register_forward_hook(self._leave_module).remove)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._hooks.close()
        super().__exit__(*error)

    def _enter_module(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        tensors = _floats((args, kwargs))
        if self._stack:
            self._own(tensors)
            if not self.origin and args and not _all_finite(_floats(args[0])):
                self._blame()
        elif bad := [
            key for key, tensor in named_tensors([*args, kwargs]).items() if _is_bad_input(key, tensor)
        ]:
            self.origin = NanOrigin(stage="input", tensor=bad[0])
        self._stack.append((name, type(module).__name__, []))

    def _leave_module(self, module: Any, args: Any, output: Any) -> None:
        tensors = _floats(output)
        self._own(tensors)
        if not self.origin and not _all_finite(tensors[:1]):
            prefix = self._stack[-1][0]
            self.origin = first_bad_weight(list(module.named_parameters(prefix, recurse=False)))
            if not self.origin:
                self._blame()
        self._stack.pop()

    def _blame(self) -> None:
        name, kind, operations = self._stack[-1]
        overflows = [operation for operation in operations if "peak" in operation]
        cause = (overflows or operations or [{}])[0]
        self.origin = NanOrigin(stage="forward", module=name, module_class=kind, **cause)

    def _own(self, tensors: list[Any]) -> None:
        """Nodes that no module has claimed yet were made by the one that is running."""
        for tensor in tensors:
            for node in nodes_below(tensor, _MODULE_NODES, lambda node, _: _OWNER in node.metadata):
                node.metadata[_OWNER] = self._stack[-1][:2]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        watching = (
            self._stack and not self.origin and not op.is_view and not any(fill in name for fill in _FILLS)
        )
        if watching and not _all_finite(made := _floats(result)):
            given = [tensor for tensor in _floats((args, kwargs)) if tensor is not made[0]]
            if _all_finite(given):
                overflow = {} if op._schema.is_mutable else _overflow(op, args, kwargs, made[0])
                self._stack[-1][2].append({"operation": name, "dtype": _dtype_name(made[0]), **overflow})
        return result


def _overflow(op: Any, args: Any, kwargs: Any, result: Any) -> dict[str, Any]:
    """The value that a 16-bit operation was trying to hold, if fp32 can."""
    if result.element_size() >= 4:
        return {}
    wide_args, wide_kwargs = tree_map_only(torch.Tensor, _widen, (args, kwargs))
    if "dtype" in wide_kwargs:
        wide_kwargs["dtype"] = torch.float32
    peak, limit = _floats(op(*wide_args, **wide_kwargs))[0].abs().max().item(), torch.finfo(result.dtype).max
    return {"peak": peak, "limit": limit} if math.isfinite(peak) and peak > limit else {}


def _trace_backward(output: Any, aliases: dict[int, Any], scale: float) -> NanOrigin | None:
    origins: list[NanOrigin] = []

    def check(name: str, owner: tuple[str, str], made: Any, given: Any) -> None:
        if not origins and not _all_finite(_floats(made)) and _all_finite(_floats(given)):
            dtype = _dtype_name(next(tensor for tensor in _floats(made) if not _is_finite(tensor)))
            origins.append(
                NanOrigin(
                    stage="backward", module=owner[0], module_class=owner[1], operation=name, dtype=dtype
                )
            )

    for node in nodes_below(output, _MODULE_NODES):
        node.register_hook(partial(check, node.name(), node.metadata.get(_OWNER, ("", "the model"))))
    for alias in aliases.values():
        alias.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    # The true gradient of a loss computed outside the model is gone. Any other meets the same 0/0 or 0 * inf.
    output.backward(
        torch.randn_like(output) / output.numel() * scale if output.ndim else torch.full_like(output, scale)
    )
    return origins[0] if origins else None


def _is_bad_input(name: str, tensor: Any) -> bool:
    return tensor.is_floating_point() and "mask" not in name and not _is_finite(tensor)


def _floats(value: Any) -> list[Any]:
    return [
        leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    ]


def _is_finite(tensor: Any) -> bool:
    return bool(tensor.detach().isfinite().all())


def _all_finite(tensors: list[Any]) -> bool:
    return all(map(_is_finite, tensors))


def _widen(tensor: Any) -> Any:
    return tensor.float() if tensor.is_floating_point() else tensor


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
