"""Runs a forward call again so that the run cannot tell.

By default only stock code runs (`stock.py`), on stand-ins for the model's attributes (`stand_ins.py`), and it may
write only to memory that it allocated itself. With `--probes` the user's own code runs too, whatever it changes.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from trainwreck.recorder.batches.tensors import named_tensors
from trainwreck.recorder.loop.forward_call import Inputs
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.trained_model import is_sharded, spans_ranks
from trainwreck.recorder.probes import operations, pieces
from trainwreck.recorder.probes.generators import undisturbed_generators
from trainwreck.recorder.probes.memory import Meter, NoRoom
from trainwreck.recorder.probes.stand_ins import StandIns
from trainwreck.recorder.probes.stock import HeldBack, require_stock, run_stock_code
from trainwreck.recorder.process import forward_hook, libraries
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.run.measurements.probes import OwnCodeProbed

T = TypeVar("T")
# After an error of the device, every later call fails too, so it must not pass for a limit of the model.
_NOT_THE_MODELS = (CannotSee, torch.OutOfMemoryError, getattr(torch, "AcceleratorError", CannotSee))


class ProbesAreOff(CannotSee):
    def __init__(self) -> None:
        super().__init__("the recorder's probes were switched off", "Leave out --no-probes.")


class ModelRaised(CannotSee):
    def __init__(self, error: Exception) -> None:
        super().__init__(f"the model raised {type(error).__name__} when it was run again")


class Sandbox(TorchDispatchMode):
    """Sees every operation of a replay."""

    supports_higher_order_operators = True  # so that they reach us, and are refused with a reason
    is_a_probe = True  # what a library warns of meanwhile is not about the run

    def __init__(
        self,
        model: Module,
        stand_ins: StandIns,
        generators: list[torch.Generator],
        budget: float,
        anything: bool,
    ) -> None:
        super().__init__()
        self.model = model
        self.learners = {real: alias for real, alias in stand_ins.aliases.items() if alias.requires_grad}
        self.dropped_out = False  # some operation has applied dropout
        self.rounded = False  # some operation was given half precision
        self._stand_ins, self._generators, self._anything = stand_ins, generators, anything
        self._meter, self._own_weights = Meter(budget), set(map(id, stand_ins.aliases.values()))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled in a replay, and switching dynamo off at each operation takes longer than most."""
        return False

    def __torch_dispatch__(
        self, op: torch._ops.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, schema = kwargs or {}, operations.schema_of(op)
        values = [*args, *kwargs.values()]
        given = operations.tensors_in(args[:1] if op.is_view else values)
        for tensor in given:
            self.rounded |= tensor.dtype in operations.HALF
            is_trained = self.learners and type(tensor) is torch.nn.Parameter and tensor.requires_grad
            if is_trained and id(tensor) not in self._own_weights:  # backward would add to its gradient
                raise CannotSee("the model trains a weight that is not among its parameters")
        self.dropped_out |= schema.drops_out(args, kwargs)
        if not self._anything and torch.Generator in map(type, values):
            raise HeldBack("a model that draws from a generator of its own")
        for tensor in schema.written(args, kwargs):
            self._admit_a_write(tensor.untyped_storage()._cdata)
        if not (schema.is_view or schema.is_mutable):
            self._meter.admit(op, args, kwargs, given)
        result = op(*args, **kwargs)
        self._meter.count(result, [] if schema.name == "lift_fresh" else given)
        return result

    def _admit_a_write(self, storage: int) -> None:
        if storage in self._meter.storages or storage in self._stand_ins.copies:
            return
        if storage in self._stand_ins.shared:
            raise CannotSee("the model's forward pass changes its own weights, buffers or inputs")
        if not self._anything:  # such as the scratch buffer into which Unsloth dequantizes
            raise HeldBack("a forward pass that writes to a tensor outside the model")

    def run(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        """The outputs of the forward pass, with the dropout and autocast that it had."""
        for generator, state in zip(self._generators, inputs.random_states, strict=False):
            generator.set_state(state)
        inputs = pieces.mapped(inputs, lambda tensor: self._stand_ins.share(tensor.detach()))
        enabled = inputs.autocast is not None
        with torch.autocast(inputs.device_type, inputs.autocast, enabled=enabled, cache_enabled=False):
            return named_tensors(self._guarded(lambda: self.model(*inputs.args, **inputs.kwargs)))

    def backward(self, output: torch.Tensor, gradient: torch.Tensor) -> None:
        """A weight's gradient is freed as soon as the hooks on its alias in `learners` have seen it."""
        with ExitStack() as hooks:
            for alias in self.learners.values():
                hooks.enter_context(alias.register_post_accumulate_grad_hook(_free_gradient))
            self._guarded(lambda: output.backward(gradient))

    def _guarded(self, work: Callable[[], T]) -> T:
        try:
            return work() if self._anything else run_stock_code(work)
        except _NOT_THE_MODELS:
            raise
        except Exception as error:  # the script's own code, which may not take a piece of a batch
            raise ModelRaised(error) from None

    def eval(self) -> None:
        for layer in self.model.modules():
            layer.training = False
        torch.backends.mha.set_fastpath_enabled(False)  # it makes nested tensors, and warns of them

    @contextmanager
    def hooking(
        self, before: Callable[..., None] | None, after: Callable[..., None] | None
    ) -> Iterator[None]:
        """A forward pre-hook that takes kwargs, and a forward hook, on each module. Both get its name first."""
        with ExitStack() as hooks:
            for name, layer in self.model.named_modules():
                if before and not isinstance(layer, torch.jit.ScriptModule):
                    hook = functools.partial(before, name)
                    hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
                if after and not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_hook(functools.partial(after, name)))
            yield


def _free_gradient(weight: torch.Tensor) -> None:
    weight.grad = None


@contextmanager
def sandbox(
    model: Module,
    run: RunState,
    budget: float = math.inf,
    learning: Collection[int] = (),
    all_hooks: bool = False,
) -> Iterator[Sandbox]:
    """Only the weights whose `id` is in `learning` take gradients. NoRoom is raised past `budget` bytes.

    The script's own hooks may count calls or gather statistics, so they run only with `all_hooks`.
    """
    modules = list(model.modules())
    _refuse_what_cannot_be_hidden(modules)
    with ExitStack() as restore:
        forward_hook.step_aside()
        restore.callback(forward_hook.come_back)
        try:
            require_stock(modules, all_hooks)
        except HeldBack:
            if not run.options.probes:
                raise
            if OwnCodeProbed not in run.done_once:
                run.done_once.add(OwnCodeProbed)
                run.note(OwnCodeProbed())
        generators = restore.enter_context(undisturbed_generators())
        restore.enter_context(torch.set_grad_enabled(bool(learning)))
        restore.enter_context(torch.compiler.set_stance("force_eager"))
        restore.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        stand_ins = StandIns(modules, learning, all_hooks, restore)
        try:
            with Sandbox(model, stand_ins, generators, budget, anything=bool(run.options.probes)) as box:
                yield box
        except torch.OutOfMemoryError:
            raise NoRoom from None


def _refuse_what_cannot_be_hidden(modules: list[Module]) -> None:
    if any(map(is_sharded, modules[0].parameters())) or any(map(spans_ranks, modules)):
        raise CannotSee(
            "the model is sharded or holds a distributed wrapper, so one rank cannot run it again"
        )
    if forward_hook.other_threads_train():
        raise CannotSee("another thread is training, and shares the random generators")
    if saved_tensors.hooks_are_active():
        raise CannotSee("activations are being offloaded, and a second forward pass would disturb that")
    if why := libraries.ask("why_not_to_replay", modules[0]):
        raise CannotSee(why)
