"""Writes the state of a module that is evaluated, where it has the trained model's parameters by name."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from trainwreck.recorder.batches.draws import Draw
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.trained_model import TrainedModel, is_sharded, plain_name, unwrap
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.batch.evaluation import MAX_SOURCES
from trainwreck.recorder.records.state.tensors import Named, Sample, described, sampled_buffers
from trainwreck.recorder.tensors.measures import SKETCHED_VALUES, spread_out
from trainwreck.run import format
from trainwreck.run.derive.evaluation import ROUTINE_GAP
from trainwreck.run.records.state import State, TensorState


class EvaluatedStateObserver(Observer):
    """Once for each module and mode between two steps."""

    part = "evaluated-weights"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._step = 0
        self._is_routine = False
        self._seen: set[tuple[int, bool]] = set()

    @torch.no_grad()
    def before_evaluation(self, module: torch.nn.Module, given: list[object], draws: Sequence[Draw]) -> None:
        run, model, step = self.run, self.run.trained_model, self.run.steps_taken
        if step != self._step:
            self._step, self._is_routine, self._seen = step, step - self._step <= ROUTINE_GAP, set()
        key = id(module), module.training  # `update_bn` runs it in training mode first
        if self._is_routine or key in self._seen or len(self._seen) >= MAX_SOURCES or run.writer.rank:
            return
        self._seen.add(key)
        if model is None or model.sharded or run.trained_weights is None:
            return
        self._note_shared_buffers(module, model)
        parameters = _counterparts(model.trainable(spread_out), module.named_parameters())
        if len(parameters) != run.trained_weights.shape[0]:
            return
        is_a_copy = unwrap(module)[0] not in model.modules
        own_buffers = sampled_buffers(model) if is_a_copy else []
        buffers = _counterparts(own_buffers, module.named_buffers())
        sample, of_the_trained = Sample([*parameters, *buffers]), Sample(own_buffers)
        values, trained = sample.packed(SKETCHED_VALUES), of_the_trained.packed()
        # The trained parameters are those after the last step, since an average may have been swapped in since.
        for (name, _), row in zip(parameters, run.trained_weights.value, strict=True):
            trained[name] = format.pack(row.astype("<f4"))
        rows = [described(*pair) for pair in parameters] + [described(*pair, "buffer") for pair in buffers]
        found = [
            TensorState(**one, values=values.get(one["name"]), trained=trained[one["name"]]) for one in rows
        ]
        self._note(found, is_a_copy=is_a_copy, training=module.training)

    def _note_shared_buffers(self, module: torch.nn.Module, model: TrainedModel) -> None:
        """Of another model, which has parameters of its own, and is built around a part of the trained one."""
        theirs = set(map(id, module.buffers()))
        shared = [(name, one) for name, one in sampled_buffers(model) if id(one) in theirs] if theirs else []
        if shared and set(map(id, module.parameters())) - {id(one) for _, one in model.named_parameters()}:
            values = Sample(shared).packed()
            self._note([TensorState(**described(*pair, "buffer"), values=values[pair[0]]) for pair in shared])

    def _note(self, tensors: list[TensorState], **fields: Any) -> None:
        step = self.run.next_step - 1
        self.run.note(State(step=step, moment="evaluation", nth_step=self._step, tensors=tensors, **fields))


def _counterparts(wanted: Named, offered: Iterable[tuple[str, torch.Tensor]]) -> Named:
    """All of them, or none. An average of the weights usually holds its copy under a prefix of its own."""
    named = {f".{plain_name(name)}": tensor for name, tensor in offered}
    found = []
    for name, own in wanted:
        tensor = named.get(min((key for key in named if key.endswith(f".{name}")), key=len, default=""))
        if tensor is None or tensor.shape != own.shape or tensor.is_meta or is_sharded(tensor):
            return []
        found.append((name, tensor))
    return found
