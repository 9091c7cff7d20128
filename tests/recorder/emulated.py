"""Emulates on a CPU what differs on a GPU: memory that runs out, and reads that make the host wait."""

import contextlib
import sys
import weakref
from itertools import islice
from pathlib import Path
from traceback import walk_stack

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trainwreck
from trainwreck.recorder.loop import forward_call
from trainwreck.recorder.probes import generators, gradient_replay
from trainwreck.recorder.tensors import transfer

OUR_SOURCE = str(Path(trainwreck.__file__).parent)
# Each of these gives the host a value, or a shape that depends on values.
READS = """
    item cpu tolist __bool__ __float__ __int__ __index__ nonzero unique unique_consecutive masked_select equal
""".split()  # noqa: SIM905


class DeviceMemory(TorchDispatchMode):
    """Counts the bytes of live tensors, and raises as CUDA does past `capacity`."""

    def __init__(self, model, capacity=None):
        super().__init__()
        self.capacity, self.used, self.peak, self._sizes = capacity, 0, 0, {}
        for tensor in (*model.parameters(), *model.buffers()):
            self._count(tensor)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
                self._count(leaf)
        return result

    def _count(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._sizes:
            self._sizes[storage._cdata] = storage.nbytes()
            self.used += storage.nbytes()
            weakref.finalize(storage, self._free, storage._cdata)
            if self.capacity and self.used > self.capacity:
                raise torch.OutOfMemoryError("CUDA out of memory (emulated)")
            self.peak = max(self.peak, self.used)

    def _free(self, key):
        self.used -= self._sizes.pop(key)


@contextlib.contextmanager
def device_reads(monkeypatch):
    """The recorder takes every tensor to be on a device. Yields the list of its reads, which grows."""
    reads = []

    def counting(owner, name):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            caller = sys._getframe(1)
            if caller.f_code.co_filename.startswith(OUR_SOURCE) and is_a_read(name, args):
                reads.append(" < ".join(frame.f_code.co_name for frame, _ in islice(walk_stack(caller), 8)))
            return original(*args, **kwargs)

        patch.setattr(owner, name, counted)

    def is_a_read(name, args):
        if name == "to":
            return any(isinstance(where, str) and where == "cpu" for where in args[1:])
        if name == "__getitem__":
            return any(getattr(index, "dtype", None) is torch.bool for index in tree_leaves(args[1]))
        return True

    with monkeypatch.context() as patch:
        patch.setattr(transfer, "is_on_host", lambda tensor: False)
        for name in (*READS, "to", "__getitem__"):
            counting(torch.Tensor, name)
        for name in ("nonzero", "unique", "equal", "allclose", "masked_select"):
            counting(torch, name)
        yield reads


class GpuGenerator:
    """A GPU's default generator. It has no `set_state`, since that would reseed cuDNN's RNN dropout."""

    device = torch.device("cpu")

    def __init__(self, seed, monkeypatch):
        self.state = torch.Generator().manual_seed(seed)
        for module in (forward_call, generators, gradient_replay):
            monkeypatch.setattr(module, "default_generators", lambda: [torch.default_generator, self])

    def get_state(self):
        return self.state.get_state()

    def clone_state(self):
        return torch.Generator().set_state(self.get_state())

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state
