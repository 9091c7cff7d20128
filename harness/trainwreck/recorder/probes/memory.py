"""How much memory a probe may use without raising the run's peak, and the meter that holds it to that."""

import functools
import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from trainwreck.recorder.loop.trained_model import TrainedModel, local
from trainwreck.recorder.probes.operations import tensors_in
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.recorder.tensors.graph import nodes_below

SPARE_SHARE = 0.01  # of the weights
MIN_SPARE_BYTES = 2**23  # less than importing the recorder takes
_NODES = 20_000
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}


class NoRoom(CannotSee):
    def __init__(self) -> None:
        super().__init__("a probe on even a small piece of the batch would raise the run's peak memory")


class MemoryBudget:
    """A lower bound on the run's own peak, beyond its weights and its optimizer's state."""

    def __init__(self) -> None:
        self.spare = MIN_SPARE_BYTES
        self._activations = self._gradients = 0
        self._input_bytes = 0  # of the batch that made them

    def measure(self, trained_model: TrainedModel, loss: torch.Tensor, input_bytes: int) -> None:
        """Call this before a backward pass, while the graph holds all that it saved."""
        owned = tensors_in([*module.parameters(), *module.buffers()] for module in trained_model.modules)
        resident = {one.untyped_storage()._cdata: one.untyped_storage().nbytes() for one in owned}
        self.spare = max(int(SPARE_SHARE * sum(resident.values())), MIN_SPARE_BYTES)
        if getattr(loss, "grad_fn", None) is None:
            return
        saved: dict[int, int] = {}
        for tensor in tensors_in(map(saved_tensors.peek_at_all, nodes_below(loss, _NODES))):
            storage = tensor.untyped_storage()
            if storage._cdata not in resident:  # a batch may be a view of a whole data set
                saved[storage._cdata] = min(storage.nbytes(), tensor.nbytes)
        # The backward pass of the largest activation holds a gradient of that size beside it.
        self._activations = sum(saved.values()) + max(saved.values(), default=0) - input_bytes
        self._input_bytes = input_bytes

    def budget(self, trained_model: TrainedModel, input_bytes: int, gradients_were_held: bool) -> int:
        """Bytes that are free now, with no graph alive, and that the run itself fills at some point of a step."""
        weights = [local(weight) for _, weight in trained_model.trainable()]
        held = sum(weight.nbytes for weight in weights if weight.grad is not None)
        activations = self._activations * min(input_bytes / (self._input_bytes or 1), 1)
        self._gradients = max(self._gradients, held)
        free = activations if gradients_were_held else max(activations, self._gradients) - held
        devices = {weight.device for module in trained_model.modules for weight in module.parameters()}
        if gpus := [device for device in devices if device.type == "cuda"]:
            # The allocator knows. A model on several GPUs is held to the one with the least room.
            free = min(
                torch.cuda.max_memory_allocated(gpu) - torch.cuda.memory_allocated(gpu) for gpu in gpus
            )
        return int(max(free, 0)) + self.spare


class Meter:
    """Counts the live bytes that a replay has allocated, and refuses the operation that would pass the budget."""

    def __init__(self, budget: float) -> None:
        self._free = budget
        self.storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def admit(
        self,
        op: torch._ops.OpOverload,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        given: list[torch.Tensor],
    ) -> None:
        if _at_most(op.overloadpacket.__name__, given) <= self._free:
            return
        try:
            args, kwargs = tree_map_only(torch.Tensor, _without_data, (args, kwargs))
            made = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except Exception:  # its size depends on the values, so it is counted once it is made
            return
        if sum(leaf.nbytes for leaf in tree_leaves(made) if isinstance(leaf, torch.Tensor)) > self._free:
            raise NoRoom

    def count(self, result: object, given: list[torch.Tensor]) -> None:
        for tensor in tensors_in([result]):
            storage = tensor.untyped_storage()
            key = storage._cdata
            if key not in self.storages and key not in [one.untyped_storage()._cdata for one in given]:
                size = storage.nbytes()
                self._free -= size
                self.storages[key] = weakref.ref(storage, functools.partial(self._release, key, size))
        if self._free < 0:
            raise NoRoom

    def _release(self, key: int, size: int, _: object) -> None:
        del self.storages[key]
        self._free += size


def _at_most(name: str, given: list[torch.Tensor]) -> int:
    """A quick bound on an operation's output, since working out its shape takes longer than most operations."""
    if name in _PRODUCTS and len(given) > 1:
        left, right = given[-2:]
        return 8 * left.numel() // max(left.shape[-1], 1) * right.shape[-1]
    if name == "embedding":
        return 8 * given[1].numel() * given[0].shape[-1]
    return 8 * sum(map(torch.numel, given))


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
