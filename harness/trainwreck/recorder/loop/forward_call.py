"""A forward call of the model, kept until the step ends so that it can be read and run again."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trainwreck.recorder.batches.batch import HostBatch, Reading
from trainwreck.recorder.batches.draws import Draw
from trainwreck.recorder.batches.tensors import Fed, named_tensors
from trainwreck.recorder.loop.trained_model import unwrap
from trainwreck.recorder.process.guard import CannotSee

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
PROBED_DEVICES = {"cpu", "cuda"}  # whose random generators a probe can put back


@dataclass
class Inputs:
    """All that decides a forward pass but the weights."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    size: int  # in bytes
    device_type: str
    autocast: torch.dtype | None
    random_states: list[torch.Tensor]  # of `default_generators()`

    def named_tensors(self) -> dict[str, Any]:
        return named_tensors([*self.args, self.kwargs])


@dataclass(eq=False)
class ForwardCall:
    module: weakref.ref[torch.nn.Module]  # as it was called, wrappers and all
    key: object = field(default_factory=object)  # marks its outputs in the autograd graph
    fed: Fed | None = None  # None for hidden states on their way from one module to the next
    draws_before: int = 0  # how many batches the DataLoaders had delivered
    expected_draw: Draw | None = None  # a guess, for as long as `fed` is on the device
    losses: list[Reading] = field(default_factory=list)  # each sets `batch`'s losses
    batch: HostBatch | None = None  # once `fed` has been read
    draw: Draw | None = None  # what a DataLoader drew for it
    inputs: Inputs | None = None  # None where it cannot be run again
    trained: bool = False  # some output has a gradient
    shapes: dict[str, torch.Size] = field(default_factory=dict)  # of those, unless they are nested
    loss_output: str | None = None  # the one output that the loss is computed from

    @property
    def model(self) -> Any:
        """The module without its wrappers, or None once it is gone."""
        return unwrap(self.module())[0]


def default_generators() -> list[torch.Generator]:
    """The CPU's, and then every GPU's: a model's layers may be on any of them."""
    # In a fork of a process that uses CUDA, the GPUs' are still listed, and raise when they are read.
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def capture_inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Inputs | None:
    tensors: list[torch.Tensor] = []
    try:
        args, kwargs = _copy_containers((args, kwargs), tensors)
    except _NotRepeatable:
        return None
    kinds = {tensor.device.type for tensor in tensors}
    if not kinds or not kinds <= PROBED_DEVICES:
        return None
    # A model that is spread over GPUs may be fed from the CPU.
    device_type = "cuda" if "cuda" in kinds or torch.is_autocast_enabled("cuda") else "cpu"
    return Inputs(
        args,
        dict(kwargs),
        sum(tensor.nbytes for tensor in tensors),
        device_type,
        torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
        [generator.get_state() for generator in default_generators()],
    )


def not_repeatable(call: ForwardCall | None, why: str) -> CannotSee:
    """For a call with no `inputs`. The reason is `why`, unless it is the device."""
    module = call.module() if call else None
    kinds = {weight.device.type for weight in module.parameters()} if module is not None else set()
    if others := kinds - PROBED_DEVICES - {"meta"}:
        return CannotSee(f"no probe runs on the device {min(others)}", "Run `trainwreck check` on the CPU.")
    return CannotSee(why)


class _NotRepeatable(Exception):
    """An input is part of a graph, or is an object such as a cache that the call may change."""


def _copy_containers(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        if value.grad_fn is not None or value.layout != torch.strided:
            raise _NotRepeatable
        tensors.append(value)
        return value.detach() if value.requires_grad else value
    if isinstance(value, _PLAIN):
        return value
    if type(value) in (list, tuple):
        return type(value)([_copy_containers(item, tensors) for item in value])
    if isinstance(value, Mapping):
        return {key: _copy_containers(item, tensors) for key, item in value.items()}
    raise _NotRepeatable
