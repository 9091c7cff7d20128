"""Measures what is really in force, the same way with a change as without one."""

import re
from dataclasses import replace
from itertools import pairwise
from numbers import Integral
from typing import Any

from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.process.libraries import Library
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.tensors.graph import nodes_below
from trainwreck.run.records.conditions import Conditions, Order
from trainwreck.why.patches import experiment
from trainwreck.why.patches.precision import HALF, name_of

MOST_NODES = 50_000
ORDER_STEPS = 16
IN_ORDER = 0.2  # the share of indices that are lower than the one before. By chance it is a half
_FUSED_ATTENTION = re.compile("ScaledDotProduct|FlashAttn")


class ConditionsObserver(Observer):
    part = "conditions"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._now = Conditions()
        self._written: Conditions | None = None
        self._drawn: list[Any] = []

    def before_backward(self, step_state: StepState, calls: list[ForwardCall], loss: Any) -> None:
        if self.run.nth_step <= ORDER_STEPS and len(experiment.heard.drawn) > len(self._drawn):
            self._drawn = list(experiment.heard.drawn)
        if self.run.nth_step == 1 and step_state.backward_passes == 1:
            self._read(list(nodes_below(loss, MOST_NODES)) if hasattr(loss, "grad_fn") else [])

    def _read(self, nodes: list[Any]) -> None:
        modules = list(self.run.trained_submodules())
        dtypes = (weight.dtype for module in modules for weight in module.parameters(recurse=False))
        configs = (getattr(module, "config", None) for module in modules)
        declared = {getattr(config, "_attn_implementation", None) for config in configs} - {None, "eager"}
        names = " ".join({node.name() for node in nodes})
        self._now = replace(
            self._now,
            half_weights=next((name_of(dtype) for dtype in dtypes if dtype in HALF), None),
            half_tensors=any(made.dtype in HALF for node in nodes for made in node._input_metadata),
            attention=min(map(str, declared), default="sdpa" if _FUSED_ATTENTION.search(names) else None),
            checkpointing="Checkpoint" in names,
            compiled="CompiledFunction" in names,
        )

    def after_update(self, step_state: StepState) -> None:
        heard, now = experiment.heard, self._now
        experiment.heard = experiment.Heard(drawn=heard.drawn)
        for place in heard.casts.values() if self._written is None else ():
            self.run.note(place)
        self._now = replace(
            now,
            autocast=now.autocast or heard.autocast,
            first_rate=now.first_rate or heard.rate or None,
            clipped_by=max(now.clipped_by or 0, heard.clipped_by or 0) or None,
            order=_order_of(self._drawn),
            checkpointing=now.checkpointing or heard.checkpointing,
        )
        if self._now != self._written:
            self._written = self._now
            self.run.note(self._now)

    def end(self) -> None:
        if self._written is None and self.run.trained_model is not None:
            self.after_update(StepState())


def _order_of(drawn: list[Any]) -> Order | None:
    if drawn and drawn[0] is None:
        return "stream"
    if len(drawn) < 2 or not all(isinstance(index, Integral) for index in drawn):
        return None
    moves = [after < before for before, after in pairwise(drawn) if after != before]
    return "in-order" if sum(moves) <= IN_ORDER * len(moves) else "shuffled"


class Measuring(Library):
    observers = (ConditionsObserver,)
