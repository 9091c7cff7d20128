"""Compares what the model gets in an evaluation, or from `generate`, with what it got in training."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from trainwreck.run import format
from trainwreck.run.derive.generation import generation_of, gist_of, replies_of
from trainwreck.run.derive.training import TrainingBatches, moments_of, sampled_input
from trainwreck.run.measurements.evaluation import (
    Evaluation,
    EvaluationAnswers,
    HeldOutLoss,
    LaterTokens,
    Moments,
    OtherBatch,
    PromptFormat,
)
from trainwreck.run.records.base import Event
from trainwreck.run.records.batch import TRAINING_SET, Batch, Input, RowHistory, SpecialTokens, Tokens
from trainwreck.run.tokens import IGNORED

ROUTINE_GAP = 2  # steps. Calls that come again sooner are a part of training, as a teacher's are
NEARLY_ALL = 0.9
PLAIN_END_TOKENS = 4
MIN_TEXTS = 16
MIN_PROMPT_TOKENS = 3  # a shorter prompt asks for any text at all
Ids = list[int]
Source = Literal["generate", "evaluation"]
Part = Literal["start", "end", "added"]


class Evaluations:
    def __init__(self, training: TrainingBatches) -> None:
        self._training = training
        self._previous: tuple[int, int | None] | None = None  # the step and the digest of the call before
        self._gists: set[object] = set()  # of the formats and the generations that have been reported

    def take(self, batch: Batch) -> Iterator[Event]:
        gap = batch.details.get("steps_since_last")
        is_routine = gap is not None and gap <= ROUTINE_GAP
        if batch.history:
            yield self._evaluation(batch, batch.history, is_routine)
            self._previous = batch.step, batch.digest
        reloaded = bool(batch.details.get("reloaded"))
        if batch.source > TRAINING_SET and None not in (batch.loss, batch.digest) and not reloaded:
            yield HeldOutLoss(batch=batch.digest or 0, loss=batch.loss or 0.0, source=batch.source)
        if batch.answers is not None and (accuracy := batch.details.get("training_accuracy")) is not None:
            source = 2 * batch.source + reloaded
            yield EvaluationAnswers(source=source, counts=batch.answers, training_accuracy=accuracy)
        if batch.tokens and not is_routine:
            yield from self._take_tokens("evaluation", batch, batch.tokens)
        elif batch.classes and not is_routine:
            nothing: list[Ids] = [[] for _ in batch.classes]
            yield OtherBatch(
                phase="eval", inputs=nothing, targets=nothing, rows=batch.rows or [], classes=batch.classes
            )

    def take_generated(self, batch: Batch) -> Iterator[Event]:
        if tokens := batch.tokens:
            yield from self._take_tokens("generate", batch, tokens)
            if tokens.generated and (replies := tokens.generated.read()).size:
                found = generation_of(batch, tokens, replies)
                yield from self._if_new(gist_of(found), found)

    def _if_new(self, gist: object, found: Event) -> Iterator[Event]:
        if gist not in self._gists:
            self._gists.add(gist)
            yield found

    def _evaluation(self, batch: Batch, history: RowHistory, is_routine: bool) -> Evaluation:
        times, largest = history.times_trained, sampled_input(batch)
        # A row without a mark may be any.
        held = history.distinct_trained + max(batch.shape[0] - len(times), 0)
        often = 2 * history.remembered_rows / max(history.known_rows, 1)
        return Evaluation(
            routine=is_routine,
            source=batch.source,
            active_layers=int(batch.details.get("active_layers") or 0),
            repeats=bool(batch.digest) and self._previous == (batch.step, batch.digest),
            rows=len(times),
            trained_rows=sum(map(bool, times)),
            oversampled_rows=sum(count > often for count in times),
            as_large_as_training=held >= NEARLY_ALL * history.known_rows,
            tokens=history.tokens,
            distinct_tokens=history.distinct_tokens,
            inputs=moments_of([largest] if largest else []),
            training_inputs=_nearest(largest, self._training.inputs),
            rotation=history.rotation,
            remembered=history.remembered_rows / history.fed_rows if history.fed_rows else 1.0,
            folds_unseen=history.folds_unseen,
        )

    def _take_tokens(self, source: Source, batch: Batch, tokens: Tokens) -> Iterator[Event]:
        if batch.details.get("other_vocabulary"):
            return
        ids, reloaded = tokens.input_ids.read(), bool(batch.details.get("reloaded"))
        texts = [ids[sequence, start:end].tolist() for sequence, start, end in tokens.documents]
        if tokens.special.unknown is not None:
            unknown = sum(text.count(tokens.special.unknown) for text in texts)
            yield LaterTokens(source=source, reloaded=reloaded, tokens=sum(map(len, texts)), unknown=unknown)
        if found := _format(source, texts, tokens, self._new_opening(texts, tokens.special)):
            yield from self._if_new((source, found.lacking == found.prompts), found)
        if not tokens.made_up and ids.size:
            figures = format.unpack(batch.samples or "", format.SAMPLE)[: len(texts)]
            is_packed = len(texts) > len(ids)
            yield OtherBatch(
                phase="generate" if source == "generate" else "eval",
                inputs=texts,
                targets=replies_of(tokens, tokens.generated.read())
                if tokens.generated
                else _labels(batch, tokens),
                losses=list(map(_measured_loss, figures)),
                targets_are_text=bool(tokens.generated or {"causal", "encoder_decoder"} & set(batch.traits)),
                rows=(batch.rows or [])[: len(texts)] if not is_packed else [],
                classes=batch.classes,
            )

    def _new_opening(self, prompts: list[Ids], roles: SpecialTokens) -> Ids:
        """A special token that training never had, and that opens every prompt, as a chat template makes it do."""
        usual = {roles.bos, roles.eos, roles.pad, roles.unknown, roles.mask, *self._training.special_ids}
        openings = {token for prompt in prompts for token in prompt[prompt[:1] == [roles.bos] :][:1]}
        is_new = len(openings) == 1 and openings <= set(roles.reserved) - usual
        return list(openings) if is_new and self._training.sampled_texts >= MIN_TEXTS else []


def _nearest(given: Input | None, trained: list[Input]) -> Moments | None:
    """A training batch, or all of them pooled. An outlier spoils the pooled spread, and a batch of one has little."""
    alike = [one for one in trained if given and one.std and len(one.shape) == len(given.shape)]
    if given is None or (pooled := moments_of(alike)) is None:
        return None

    def distance(one: Moments) -> float:
        return math.hypot((given.mean or 0) - one.mean, (given.std or 0) - one.std) / one.std

    singly = [replace(pooled, mean=one.mean or 0, std=one.std or 1) for one in alike]
    return min([pooled, *singly], key=distance)


def _measured_loss(sample: np.void) -> float | None:
    return float(sample["loss"]) if sample["flags"] & format.MEASURED and sample["supervised"] else None


def _labels(batch: Batch, tokens: Tokens) -> list[Ids]:
    """The target tokens of each document."""
    labels = tokens.labels.read() if tokens.labels else np.zeros(0)
    if labels.ndim != 2:
        return [[] for _ in tokens.documents]
    apart = tokens.labels_are_apart
    if "causal" in batch.traits and not apart:
        labels[:, :1] = IGNORED  # nothing predicts the first token
    rows = (labels[row] if apart else labels[row, start:end] for row, start, end in tokens.documents)
    return [row[row != IGNORED].tolist() for row in rows]


def _format(source: Source, prompts: list[Ids], tokens: Tokens, opening: Ids) -> PromptFormat | None:
    """None where the training texts have nothing in common, and the prompts have no new `opening`."""
    roles = tokens.special
    special = set(roles.reserved) - ({roles.pad} - {roles.bos, roles.eos})
    frames: dict[Part, Ids] = {"added": opening}
    if not opening:
        frames = {"start": tokens.common_start or [], "end": _cue(tokens.common_end or [], special)}
        frames = {part: ids for part, ids in frames.items() if len(ids) > 1 or special.intersection(ids)}
        prompts = [prompt for prompt in prompts if len(prompt) >= MIN_PROMPT_TOKENS]
    if not frames or not prompts:
        return None
    lacks = [
        next((part for part, ids in frames.items() if opening or _lacks(prompt, ids, part, special)), None)
        for prompt in prompts
    ]
    part = next(filter(None, lacks), next(iter(frames)))
    ids, prompt = frames[part], prompts[lacks.index(part) if part in lacks else 0]
    return PromptFormat(
        source=source,
        prompts=len(prompts),
        lacking=sum(map(bool, lacks)),
        part=part,
        frame_tokens=len(ids),
        frame=None,
        frame_ids=[] if tokens.made_up else ids,
        lacks_special=not opening and bool(special.intersection(ids) - set(prompt)),
        prompted=tokens.prompted,
    )


def _cue(end: Ids, special: set[int]) -> Ids:
    """What all prompts end with, less the words that only the data has in common."""
    first = next((place for place, token in enumerate(end) if token in special), None)
    return end[-PLAIN_END_TOKENS:] if first is None else end[first:]


def _lacks(prompt: Ids, frame: Ids, part: str, special: set[int]) -> bool:
    if prompt == frame[: len(prompt)]:  # the model is left to write the rest
        return False
    if part == "end" and special.intersection(frame):
        # A chat template uses the same special tokens in every turn, so only their order tells.
        core = frame if frame[-1] in special else frame[:-1]
        return not any(prompt[place : place + len(core)] == core for place in range(len(prompt)))
    missing = set(frame) - set(prompt)
    return bool(missing & special) or 2 * len(missing) >= len(set(frame))
