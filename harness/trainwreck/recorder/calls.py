"""A forward call of the model, kept until the step ends so that it can be run again."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trainwreck.recorder.batches.batch import Batch
from trainwreck.recorder.batches.draws import Draw

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Inputs:
    """All that decides a forward pass but the weights."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    size: int  # in bytes
    device_type: str
    autocast: Any  # a dtype, or None
    cpu_random_state: Any
    cuda_random_states: dict[int, Any]


@dataclass(eq=False)
class Call:
    module: weakref.ref[Any]  # as it was called, wrappers and all
    key: object = field(default_factory=object)  # marks its outputs in the autograd graph
    batch: Batch | None = None
    draw: Draw | None = None  # what a DataLoader drew for it
    inputs: Inputs | None = None  # None where it cannot be run again
    trained: bool = False  # some output has a gradient
    measured: bool = False  # the batch's losses are known
    loss_output: str | None = None  # the one output that the loss is computed from
    checksums: dict[str, float] = field(default_factory=dict)  # of the outputs, on a probed step
    cotangent: Any = None  # the loss's gradient at `loss_output`, on a probed step


def capture_inputs(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Inputs | None:
    tensors: list[Any] = []
    try:
        args, kwargs = _copy_containers((args, kwargs), tensors)
    except _NotRepeatable:
        return None
    if not tensors:
        return None
    devices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    if isinstance(module, torch.nn.DataParallel):
        devices.update(module.device_ids)
    device_type = tensors[0].device.type
    if device_type not in ("cpu", "cuda"):
        return None
    return Inputs(
        args,
        dict(kwargs),
        sum(tensor.nbytes for tensor in tensors),
        device_type,
        torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
        torch.get_rng_state(),
        {index: torch.cuda.get_rng_state(index) for index in devices},
    )


class _NotRepeatable(Exception):
    """An input is part of a graph, or is an object such as a cache that the call may change."""


def _copy_containers(value: Any, tensors: list[Any]) -> Any:
    if isinstance(value, torch.Tensor):
        if value.grad_fn is not None or value.layout != torch.strided:
            raise _NotRepeatable
        tensors.append(value)
        return value.detach() if value.requires_grad else value
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Mapping):
        return {key: _copy_containers(item, tensors) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy_containers(item, tensors) for item in value)
    raise _NotRepeatable
