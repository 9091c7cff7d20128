"""Hears the additions of a scalar with no gradient to one that has. The graph keeps no trace of such a value."""

import functools
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from trainwreck.recorder.integrations.inventory import ADDITIONS
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.trained_model import is_compiled
from trainwreck.recorder.process import forward_hook, places
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.process.stacks import code_line
from trainwreck.recorder.tensors.transfer import fetch
from trainwreck.run.records.graph import ConstantTerm

MARK = "trainwreck-constant"  # in the metadata of the sum's node: a function that gives the ConstantTerm
_NAMES = [patch.target.rpartition(".")[2] for patch in ADDITIONS]
LINES_ABOVE = 200
_NAME = re.compile(r"\w+")
_ASSIGNMENT = re.compile(r"\s*(\w+)\s*=(?!=)(.*)")
_NEW_TENSOR = re.compile(r"\b(tensor|\w*zeros\w*|full|Tensor)\(")


class Additions:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._ours: dict[str, Callable[..., Any]] = {}

    def start(self, model: torch.nn.Module) -> bool:
        """False while another run is listening."""
        if is_compiled(model):
            raise CannotSee("the model is compiled, so the terms of its loss cannot be followed")
        if not self._ours and not any(name in vars(torch.Tensor) for name in _NAMES):
            for name in _NAMES:
                self._ours[name] = self._wrapped(getattr(torch.Tensor, name))
                setattr(torch.Tensor, name, self._ours[name])
        return bool(self._ours)

    def stop(self) -> None:
        while self._ours:
            name, ours = self._ours.popitem()
            if vars(torch.Tensor).get(name) is ours:
                delattr(torch.Tensor, name)

    def _wrapped(self, addition: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(addition)
        def add(left: torch.Tensor, right: object) -> object:
            if torch.compiler.is_compiling() or type(left) is not torch.Tensor or left.dim():
                return addition(left, right)
            constant = self._run.guard("loss-terms", self._constant_among, left, right, sys._getframe(1))
            result = addition(left, right)
            if constant and (node := getattr(result, "grad_fn", None)) is not None:
                node.metadata[MARK] = constant
            return result

        return add

    def _constant_among(
        self, left: torch.Tensor, right: Any, caller: FrameType
    ) -> Callable[[], object] | None:
        is_scalar = type(right) is float or (type(right) is torch.Tensor and not right.dim())
        if not is_scalar or left.requires_grad == getattr(right, "requires_grad", False):
            return None
        is_traced = torch._C._are_functorch_transforms_active() or forward_hook.is_capturing()
        if is_traced or not torch.is_grad_enabled():
            return None
        constant = right if left.requires_grad else left
        place, value = places.of_frame("loss", caller, self._run.options.text), fetch(constant)
        term = functools.partial(
            ConstantTerm,
            file=place.file if place else None,
            line=place.line if place else None,
            text=(place.source[0] or None) if place and place.source else None,
            added_by=caller.f_code.co_qualname,
            computed=place is not None and torch.is_tensor(constant) and _is_computed(caller),
        )
        return lambda: term(value=float(value))


def _is_computed(frame: FrameType) -> bool:
    """Whether the line adds a scalar with no gradient that its function only ever computes from larger tensors."""
    file = frame.f_code.co_filename
    tensors = {name: one for name, one in frame.f_locals.items() if type(one) is torch.Tensor}
    numbers = range(max(frame.f_code.co_firstlineno, frame.f_lineno - LINES_ABOVE), frame.f_lineno)
    assignments = [found for number in numbers if (found := _ASSIGNMENT.match(code_line(file, number)))]

    def reduces(formula: str) -> bool:
        operands = (tensors.get(name) for name in _NAME.findall(formula.partition("(")[2]))
        return not _NEW_TENSOR.search(formula) and any(one is not None and one.dim() for one in operands)

    for name in _NAME.findall(code_line(file, frame.f_lineno)):
        formulas = [found[2] for found in assignments if found[1] == name]
        if name in tensors and not tensors[name].dim() and not tensors[name].requires_grad and formulas:
            return all(map(reduces, formulas))
    return False
