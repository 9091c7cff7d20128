"""Runs a batch again, watching every module, to find where its first NaN or infinity is made."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainwreck.recorder.loop.forward_call import ForwardCall, Inputs
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch
from trainwreck.recorder.loop.trained_model import plain_name
from trainwreck.recorder.probes import pieces
from trainwreck.recorder.probes.float32 import results_in_float32
from trainwreck.recorder.probes.memory import NoRoom
from trainwreck.recorder.probes.replay import Sandbox, sandbox
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.tensors.graph import nodes_below
from trainwreck.run.records.gradients import NanOrigin

MAX_PIECES = 48
_OWNER = "trainwreck-module"
_MODULE_NODES = 100_000
# These make infinities on purpose, as masks, or leave memory as they found it.
_FILLS = ("empty", "full", "fill", "scalar_tensor", "where", "resize", "new_")


class _Found(CannotSee):
    """Ends a replay at once, since all that follows would only take memory."""

    def __init__(self, origin: NanOrigin) -> None:
        super().__init__("the search is over")
        self.origin = origin


class Search:
    """Runs a whole batch where it fits, or else its halves, or else its first tokens.

    With `spoiled`, the weights whose gradients are not finite, it searches the backward pass and not the forward.
    """

    def __init__(self, run: RunState, spoiled: list[str] | None, scale: float) -> None:
        self.saw_everything = True
        self._run, self._spoiled, self._scale = run, set(spoiled or ()), scale

    def origin_in(self, micro: MicroBatch) -> NanOrigin | None:
        run, trained_model = self._run, self._run.trained_model
        calls = [(call, call.inputs) for call in micro.calls if call.inputs and call.module() is not None]
        self.saw_everything &= trained_model is not None and 0 < len(calls) == len(micro.calls)
        if trained_model is None or not calls:
            return None
        budget = run.memory.budget(trained_model, micro.input_bytes, micro.gradients_were_held)
        spoiled = [weight for name, weight in trained_model.trainable() if name in self._spoiled]
        # The gradient of a large weight would not fit, and the layers above it are reached without it.
        learning = set(map(id, [weight for weight in spoiled if 4 * weight.nbytes <= budget] or spoiled))
        for call, inputs in calls:
            opened = partial(sandbox, call.model, run, budget, learning, all_hooks=True)
            if origin := self._in_pieces(opened, call, inputs):
                return origin
        return None

    def _in_pieces(self, opened: Callable[[], Any], call: ForwardCall, whole: Inputs) -> NanOrigin | None:
        waiting = [(share, True) for share in pieces.device_shares(call.module(), whole)]
        for _ in range(MAX_PIECES):
            if not waiting:
                break
            inputs, is_whole = waiting.pop(0)
            try:
                with opened() as box:
                    self._trace(box, inputs, call.loss_output or "loss")
            except _Found as found:
                if is_whole or not _could_be_the_pieces_own(found.origin):
                    return found.origin
            except NoRoom:
                waiting[:0] = [(smaller, False) for smaller in self._smaller(inputs)]
        self.saw_everything &= not waiting
        return None

    def _smaller(self, inputs: Inputs) -> list[Inputs]:
        count, ids = pieces.row_count(inputs) or 0, pieces.ids_of(inputs)
        if count >= (2 if ids is not None else 4):  # statistics over a batch of one may be NaN by themselves
            return [pieces.rows(inputs, range(count // 2)), pieces.rows(inputs, range(count // 2, count))]
        if not pieces.can_shorten(inputs) or ids.shape[1] < 4:
            raise NoRoom
        self.saw_everything = False
        return [pieces.prefix(inputs, ids.shape[1] * 2 // 3)]

    def _trace(self, box: Sandbox, inputs: Inputs, loss_output: str) -> None:
        with _ForwardTrace(not self._spoiled) as trace, box.hooking(trace.enter, trace.leave):
            output = box.run(inputs).get(loss_output)
        if output is not None and output.requires_grad and self._spoiled and is_finite(output):
            _trace_backward(output, box, self._scale)
        elif self._spoiled:
            self.saw_everything = False


def _could_be_the_pieces_own(origin: NanOrigin) -> bool:
    """A piece may have no label, and then its mean loss is 0/0."""
    takes_a_mean = str(origin.operation).startswith(("nll_loss", "div", "mean"))
    return origin.stage == "forward" and takes_a_mean and not origin.module


def first_bad_input(micro: MicroBatch) -> NanOrigin | None:
    given = (one for call in micro.calls if call.inputs for one in call.inputs.named_tensors().items())
    bad = next((name for name, tensor in given if "mask" not in name and not is_finite(tensor)), None)
    return None if bad is None else NanOrigin(stage="input", tensor=bad)


def first_bad_weight(named: list[tuple[str, torch.Tensor]]) -> NanOrigin | None:
    for name, weight in named:
        if not weight.is_meta and not is_finite(weight):
            return NanOrigin(stage="update", tensor=name, dtype=_dtype_name(weight))
    return None


class _ForwardTrace(TorchDispatchMode):
    """Modules tell where the trouble surfaced, since masks hold harmless infinities. Operations tell why."""

    supports_higher_order_operators = True

    def __init__(self, searching: bool) -> None:
        """Unless `searching`, it only marks each autograd node with the module that made it."""
        super().__init__()
        self._searching = searching
        self._stack: list[tuple[str, str, list[dict[str, Any]]]] = []  # name, class, operations that went bad

    def enter(
        self, name: str, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if self._stack:
            self._own(_floats((args, kwargs)))
            if self._searching and not is_finite(args[:1]):
                self._blame()
        self._stack.append((plain_name(f"{name}.").rstrip("."), type(module).__name__, []))

    def leave(self, name: str, module: torch.nn.Module, args: tuple[Any, ...], output: object) -> None:
        tensors = _floats(output)
        self._own(tensors)
        if self._searching and not is_finite(tensors[:1]):
            if origin := first_bad_weight(list(module.named_parameters(self._stack[-1][0], recurse=False))):
                raise _Found(origin)
            self._blame()
        self._stack.pop()

    def _blame(self) -> None:
        name, kind, operations = self._stack[-1]
        overflows = [operation for operation in operations if "peak" in operation]
        cause = (overflows or operations or [{}])[0]
        raise _Found(NanOrigin(stage="forward", module=name, module_class=kind, **cause))

    def _own(self, tensors: list[torch.Tensor]) -> None:
        """Nodes that no module has claimed yet were made by the one that is running."""
        for tensor in tensors:
            for node in nodes_below(tensor, _MODULE_NODES, lambda node, _: _OWNER in node.metadata):
                node.metadata[_OWNER] = self._stack[-1][:2]

    def __torch_dispatch__(
        self, op: torch._ops.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if not self._searching or not self._stack or op.is_view:
            return result
        name = op.overloadpacket.__name__
        if not any(fill in name for fill in _FILLS) and not is_finite(made := _floats(result)):
            given = [tensor for tensor in _floats((args, kwargs)) if tensor is not made[0]]
            if is_finite(given):
                overflow = {} if op._schema.is_mutable else _overflow(op, args, kwargs, made[0])
                self._stack[-1][2].append({"operation": name, "dtype": _dtype_name(made[0]), **overflow})
        return result


def _overflow(
    op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: torch.Tensor
) -> dict[str, Any]:
    """The value that a 16-bit operation was trying to hold, if fp32 can."""
    if result.element_size() >= 4:
        return {}
    peaks = [_peak(_floats(part)[0]) for part in results_in_float32(op, args, kwargs)]
    peak, limit = max(peaks), torch.finfo(result.dtype).max
    return {"peak": peak, "limit": limit} if math.isfinite(sum(peaks)) and peak > limit else {}


def _trace_backward(output: torch.Tensor, box: Sandbox, scale: float) -> None:
    was_given_finite: dict[int, bool] = {}

    def before(number: int, given: Any) -> None:
        was_given_finite[number] = is_finite(given)  # a fused kernel may write over them

    def check(number: int, name: str, module: str, kind: str, made: Any, _: Any) -> None:
        if was_given_finite.get(number) and (bad := [one for one in _floats(made) if not is_finite(one)]):
            dtype = _dtype_name(bad[0])
            raise _Found(
                NanOrigin(stage="backward", module=module, module_class=kind, operation=name, dtype=dtype)
            )

    for number, node in enumerate(nodes_below(output, _MODULE_NODES)):
        node.register_prehook(partial(before, number))
        node.register_hook(partial(check, number, node.name(), *node.metadata.get(_OWNER, ("", "the model"))))
    # The true gradient of a loss computed outside the model is gone. Any other meets the same 0/0 or 0 * inf.
    gradient = torch.randn_like(output) if output.ndim else torch.ones_like(output)
    box.backward(output, gradient.mul_(scale / output.numel()))


def _floats(value: object) -> list[torch.Tensor]:
    """Not a 4-bit weight, whose packed bits may be stored as bfloat16."""
    tensors = (one for one in tree_leaves(value) if isinstance(one, torch.Tensor) and not one.is_sparse)
    tensors = (one for one in tensors if getattr(one, "quant_state", None) is None)
    return [one for one in tensors if one.is_floating_point() and one.element_size() > 1]


def _peak(tensor: torch.Tensor) -> float:
    """The largest magnitude, or NaN. Unlike `isfinite`, it makes no tensor of the same size."""
    low, high = map(float, torch.aminmax(tensor.detach())) if tensor.numel() else (0.0, 0.0)
    return math.nan if math.isnan(low) or math.isnan(high) else max(-low, high)


def is_finite(value: object) -> bool:
    """Of a tensor, or of all those in a container."""
    return all(math.isfinite(_peak(tensor)) for tensor in _floats(value))


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
