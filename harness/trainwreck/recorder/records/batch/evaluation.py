"""Writes the first batches of each evaluation, of the trained model or of the same weights loaded again."""

import math
import operator
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.batches import token_loss
from trainwreck.recorder.batches.batch import HostBatch
from trainwreck.recorder.batches.draws import Draw
from trainwreck.recorder.batches.rows import unknown_rows
from trainwreck.recorder.batches.tensors import Fed, fetch_batch, is_integer, named_tensors
from trainwreck.recorder.loop.forward_call import ForwardCall
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import MicroBatch, StepState
from trainwreck.recorder.loop.trained_model import TrainedModel, traits_of, unwrap
from trainwreck.recorder.process import places
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.batch.contents import digest_of, inputs_of, tokens_of
from trainwreck.recorder.records.batch.special_tokens import special_tokens_of
from trainwreck.recorder.records.batch.trained_rows import TrainedRows
from trainwreck.recorder.records.state.modules import modal_layers
from trainwreck.recorder.tensors.measures import checksum_of, weight_sample
from trainwreck.recorder.tensors.transfer import to_host
from trainwreck.run import format
from trainwreck.run.derive.evaluation import ROUTINE_GAP
from trainwreck.run.records.batch import NO_LOADER, TRAINING_SET, Batch
from trainwreck.run.records.data import NEXT_DATA_SET, Data
from trainwreck.run.tokens import IGNORED, Grid

# In one evaluation. Of later calls, and between the evaluations that are sampled, only the loss is written.
CALLS_OF_A_SOURCE, MAX_SOURCES, LOSSES, TOKENS_OF_A_SOURCE = 8, 4, 32, 2**13
LOSSES_READ, BAD_LOSSES = 512, 8  # past the first, a loss is written only if it is not finite
GROWTH = 1.25  # of the step, from one evaluation that is sampled to the next
READ_AHEAD = 4  # batches
TRAINING_SETS = 16  # a script with more makes one for each epoch or shard
RECENT_SAMPLES, MAX_ANSWERS, CLASSES_KEPT = 256, 512, 128


@dataclass
class _Evaluation:
    """The calls without gradients that follow one step, by module and source."""

    step: int = 0
    gap: int | None = None  # steps since the one before
    calls: Counter[Hashable] = field(default_factory=Counter)
    tokens: Counter[Hashable] = field(default_factory=Counter)


@dataclass
class _Call:
    """Its output is still to come."""

    fields: dict[str, Any]  # of its `Batch`
    module: torch.nn.Module
    fed: Fed
    given: Mapping[str, torch.Tensor]
    batch: HostBatch | None = None  # where more than the loss is written
    classes: torch.Tensor | None = None


class EvaluationObserver(Observer):
    part = "evaluation"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._rows = TrainedRows()
        self._sources: dict[Hashable, int] = {}  # by data set
        self._right: deque[bool] = deque(maxlen=RECENT_SAMPLES)  # a classifier's latest answers in training
        self._trains_on_drawn_labels = False  # as they are, with no shift or lookup in the loop
        self._evaluation = _Evaluation()
        self._sampled_step = self._bad_losses = self._training_sets = 0
        self._reloaded: dict[Hashable, bool] = {}
        self._call: _Call | None = None

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        self._rows.before_forward(call)

    def after_read(self, step_state: StepState, micro: MicroBatch) -> None:
        model = self.run.trained_model
        for call in micro.calls:
            batch, draw, module = call.batch, call.draw, call.model
            if batch is None or model is None or module not in model.modules:
                continue
            if draw is not None and self._sources.get(draw.dataset_key) != TRAINING_SET:
                self._begin_to_train_on(draw)
            if batch.ids.size:
                self.run.common_tokens.learn(batch, traits_of(module).causal)
            self._rows.add(call, batch, module, model)
            if len(micro.calls) == 1 and (labels := batch.answers.get("label")):
                if not self._right and draw is not None and draw.classes is not None:
                    self._trains_on_drawn_labels = to_host(draw.classes[: len(labels)]).tolist() == labels
                self._right.extend(map(operator.eq, labels, batch.answers["prediction"]))

    def _begin_to_train_on(self, draw: Draw) -> None:
        self._sources[draw.dataset_key] = TRAINING_SET
        self._training_sets += 1
        if 1 < self._training_sets <= TRAINING_SETS:
            self.run.note(Data(name=NEXT_DATA_SET))

    def before_evaluation(self, module: torch.nn.Module, given: list[object], draws: Sequence[Draw]) -> None:
        run, model, module, self._call = self.run, self.run.trained_model, unwrap(module)[0], None
        is_own = module in run.trained_modules
        if model is None or not (is_own or self._is_reloaded(module, model)) or not self._is_evaluating():
            return
        source = (
            self._sources.setdefault(draws[-1].dataset_key, len(self._sources) + 1) if draws else NO_LOADER
        )
        evaluation, key = self._evaluation, (id(module), source)
        if key not in evaluation.calls and len(evaluation.calls) >= MAX_SOURCES:
            return
        evaluation.calls[key] += 1
        is_whole = evaluation.step == self._sampled_step and evaluation.calls[key] <= CALLS_OF_A_SOURCE
        keeps_the_loss = is_own and source > TRAINING_SET and evaluation.calls[key] <= LOSSES_READ
        tensors = named_tensors(given)
        if not (is_whole or keeps_the_loss) or (fed := fetch_batch(tensors)) is None:
            return
        draw = _draw_of(fed, draws, evaluation.calls[key]) if is_whole else None
        rows = draw.rows if draw else None
        fields: dict[str, Any] = {
            "number": evaluation.calls[key] - 1,
            "source": source,
            "rows": rows if rows and len(rows) == fed.shape[0] <= MAX_ANSWERS else None,
            "details": {"reloaded": not is_own, "steps_since_last": evaluation.gap},
        }
        call = self._call = _Call(fields, module, fed, tensors)
        if not is_whole:
            return
        batch = call.batch = HostBatch(fed, fed.labels, traits_of(module).encoder_decoder)
        fields |= {"traits": traits_of(module).names(), "inputs": inputs_of(tensors, compare_rows=False)()}
        if is_own:
            fields["history"] = self._rows.history_of(batch, tensors, module, model)
            layers = modal_layers(module) if module.training else ()
            fields["details"]["active_layers"] = sum(layer.training for layer in layers)
        if batch.ids.size and (room := TOKENS_OF_A_SOURCE - evaluation.tokens[key]) > 0:
            evaluation.tokens[key] += batch.ids.size
            special = special_tokens_of(run, module)
            fields["tokens"] = tokens_of(batch, special, run.options.text, room, run.common_tokens)
        call.classes = self._classes(call, draw) if self._right else None
        if evaluation.calls[key] == 1 and (place := places.here("evaluation", run.options.text)):
            run.note(place.at(run.next_step - 1))

    def _is_evaluating(self) -> bool:
        """False once the calls have turned out to come with nearly every step."""
        step, last = self.run.steps_taken, self._evaluation.step
        if step != last and not self._rows.is_stopped:
            gap = step - last if last else None
            self._evaluation = _Evaluation(step, gap)
            self._rows.is_stopped = gap is not None and gap <= ROUTINE_GAP and not self.run.ended
            if self._rows.is_stopped or self.run.ended or step >= GROWTH * self._sampled_step:
                self._sampled_step = step
        return step == self._evaluation.step

    def _is_reloaded(self, module: torch.nn.Module, model: TrainedModel) -> bool:
        if model.sharded or type(module) is not type(model.model) or self._rows.is_stopped:
            return False
        key = id(module), self.run.steps_taken
        if key not in self._reloaded:
            own = checksum_of(weight_sample(TrainedModel([module])))
            self._reloaded = {key: own == checksum_of(self.run.trained_weights)}
        return self._reloaded[key]

    def _classes(self, call: _Call, draw: Draw | None) -> torch.Tensor | None:
        if (labels := call.given.get("labels")) is not None:
            return labels if labels.ndim == 1 and is_integer(labels) else None
        if draw and self._trains_on_drawn_labels and draw.fingerprint is not None:
            return draw.classes if draw.fingerprint == call.fed.fingerprint else None
        return None

    @torch.no_grad()
    def after_evaluation(self, output: object) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        fields, fed, outputs = call.fields, call.fed, named_tensors(output)
        is_kept = call.batch is not None
        if self.run.settings.get("objective"):  # the trainer's loss is then not the model's own
            outputs = {name: one for name, one in outputs.items() if name not in ("loss", "log_probs")}
        if fed.labels and (loss := outputs.get("loss")) is not None and loss.numel() == 1:
            fields["loss"] = float(to_host(loss.reshape(1))[0])
            is_kept |= fields["number"] < LOSSES
            if not math.isfinite(fields["loss"]):
                self._bad_losses += 1
                is_kept |= self._bad_losses <= BAD_LOSSES
                fields["details"]["without_labels"] = bool((fed.labels.value[..., 1:] == IGNORED).all())
        logits = outputs.get("logits", next(iter(outputs.values())) if len(outputs) == 1 else None)
        if call.batch is not None and "tokens" in fields:
            fields["samples"] = _samples(call, call.batch, outputs, logits)
        if call.classes is not None and logits is not None and _scores_classes(logits, len(call.classes)):
            pairs = np.stack([to_host(one[:MAX_ANSWERS]) for one in (call.classes, logits.argmax(1))], axis=1)
            fields["answers"] = _counted(pairs)
            fields["classes"] = pairs[:CLASSES_KEPT].tolist() if self.run.options.text else None
            fields["details"]["training_accuracy"] = sum(self._right) / len(self._right)
        if is_kept:
            step, digest = self.run.next_step - 1, digest_of(fed, with_labels=True)
            self.run.note(Batch(step=step, phase="eval", shape=fed.shape, digest=digest, **fields))

    def end(self) -> None:
        self._call = None


def _draw_of(fed: Fed, draws: Sequence[Draw], nth_call: int) -> Draw | None:
    """accelerate reads a batch ahead, so the latest is the call's own only if there has been a call for each."""
    same = [draw for draw in tuple(draws)[-READ_AHEAD:] if draw.fingerprint == fed.fingerprint]
    if same and fed.fingerprint is not None and all(draw.rows == same[0].rows for draw in same):
        return same[0]
    return draws[-1] if len(draws) == nth_call else None


def _scores_classes(logits: torch.Tensor, rows: int) -> bool:
    return logits.ndim == 2 and len(logits) == rows and logits.shape[1] > 1


def _counted(pairs: Grid) -> list[list[int]]:
    return np.column_stack(np.unique(pairs[pairs[:, 0] >= 0], axis=0, return_counts=True)).tolist()


def _samples(
    call: _Call, batch: HostBatch, outputs: Mapping[str, torch.Tensor], logits: torch.Tensor | None
) -> str:
    """With each one's loss, where the model computed a loss, and so had the memory for that."""
    traits, fed = traits_of(call.module), call.fed
    token_loss.mark_supervised(batch, traits.causal)
    reading = token_loss.from_log_probs(fed, outputs)
    if reading is None and "loss" in outputs and fed.labels:
        inputs = {} if traits.encoder_decoder else call.given
        reading = token_loss.from_logits(fed, inputs, call.given["labels"], logits, traits.causal)
    if reading:
        reading(batch)
    batch.place(unknown_rows(batch.documents(), ""))
    return format.pack(batch.samples(0).figures[: len(call.fields["tokens"].documents)])
