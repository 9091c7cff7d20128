"""What the training batches teach, a step at a time."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from trainwreck.run import format
from trainwreck.run.derive.label_counts import Taught, labels_of
from trainwreck.run.measurements.data import Collation, RankBatch
from trainwreck.run.measurements.evaluation import Moments
from trainwreck.run.measurements.fingerprints import SamplePrints
from trainwreck.run.measurements.generation import TextEndings
from trainwreck.run.measurements.targets import EntityTags, FirstInputs
from trainwreck.run.measurements.update import LossScale
from trainwreck.run.records.base import Event
from trainwreck.run.records.batch import Batch, Input, SpecialToken
from trainwreck.run.tokens import IGNORED, ahead

FIRST_STEPS = 3
ENOUGH_TEXTS = 8
TAIL = 3  # tokens: a template may put a newline and an end-of-sequence token after its own terminator


def sampled_input(batch: Batch) -> Input | None:
    return next((one for one in batch.inputs if one.values), None)


def moments_of(inputs: list[Input]) -> Moments | None:
    if not inputs:
        return None
    counts, means, stds = np.array([[one.values, one.mean, one.std] for one in inputs], float).T
    mean = float(np.average(means, weights=counts))
    std = math.sqrt(np.average(stds**2 + (means - mean) ** 2, weights=counts))
    return Moments(values=int(counts.sum()), mean=mean, std=std) if math.isfinite(std) else None


class TrainingBatches:
    def __init__(self) -> None:
        self.inputs: list[Input] = []  # the largest floating-point one of each batch
        self.special_ids: set[int] = set()  # that the sampled texts hold
        self.sampled_texts = 0
        self._of_the_step: list[Batch] = []
        self._steps = self._texts = 0
        self._endings: Counter[SpecialToken] = Counter()
        self._collation_is_known = False

    def take(self, batch: Batch, settings: Mapping[str, Any]) -> Iterator[Event]:
        self._of_the_step = [*(one for one in self._of_the_step[-1024:] if one.step == batch.step), batch]
        if found := sampled_input(batch):
            self.inputs.append(found)
        if (tokens := batch.tokens) and "causal" in batch.traits:
            ids = tokens.input_ids.read().ravel().tolist()
            self.special_ids |= set(tokens.special.reserved).intersection(ids)
            self.sampled_texts += len(tokens.documents)
        if batch.details.get("is_last"):
            self._steps += 1
            yield from self._step(self._of_the_step, settings)

    def _step(self, batches: list[Batch], settings: Mapping[str, Any]) -> Iterator[Event]:
        if self._steps <= FIRST_STEPS and (first := batches[0]).number == 0:
            yield from _first_inputs(first)
            if first.digest is not None and "data_parallel" in settings:
                yield RankBatch(digest=first.digest, data_parallel=settings["data_parallel"])
        yield from _prints(batches)
        yield from _loss_scale(batches)
        taught = [Taught(one, one.tokens) for one in batches if one.tokens and one.tokens.targets]
        if not taught:
            return
        yield labels_of(taught)
        for fed in taught:
            yield from self._against_the_inputs(fed)
        if not settings.get("objective"):
            yield from self._text_endings(taught, bool(settings.get("pretrained")))

    def _against_the_inputs(self, fed: Taught) -> Iterator[Event]:
        stored, given = fed.tokens.labels, fed.batch.given_labels
        if not stored or fed.tokens.labels_are_apart or stored.shape != list(fed.ids.shape):
            return
        labels = stored.read()
        if tags := fed.special.entity_beginnings:
            begins = np.isin(labels, tags)
            repeats = begins[:, 1:] & (labels[:, 1:] == labels[:, :-1])
            yield EntityTags(beginnings=int(begins.sum()), repeated=int(repeats.sum()))
        if given and fed.causal and len(labels) == fed.batch.shape[0] and not self._collation_is_known:
            self._collation_is_known = True
            counted = (labels != IGNORED) & ~fed.padding
            copies = int((counted & (labels == fed.ids)).sum())
            yield Collation(**asdict(given), fed_labels=int(counted.sum()), fed_copies=copies)

    def _text_endings(self, taught: list[Taught], pretrained: bool) -> Iterator[Event]:
        special = taught[0].special
        if self._texts >= ENOUGH_TEXTS or not special.has_tokenizer or not taught[0].causal:
            return
        for fed in taught:
            terminators = {token.id: token for token in fed.special.terminators}
            is_text = fed.counted & ahead(fed.real, 1, True)
            tails = [row[kept][-TAIL:].tolist() for row, kept in zip(fed.targets, is_text, strict=True)]
            self._texts += sum(map(bool, tails))
            for tail in filter(set(special.generation_stops).isdisjoint, tails):
                # A run of one token is an image's placeholders, or padding that is in the loss.
                single = [token for token in tail if token in terminators and tail.count(token) == 1]
                self._endings.update(terminators[token] for token in single[-1:])
        if self._texts:
            token, ended = next(iter(self._endings.most_common(1)), (None, 0))
            yield TextEndings(
                texts=self._texts,
                ended=ended,
                token=token,
                is_eos=token is not None and token.id == special.eos,
                stop_ids=special.generation_stops,
                pretrained=pretrained,
            )


def _first_inputs(batch: Batch) -> Iterator[Event]:
    if batch.details.get("calls") != 1 or not batch.inputs:
        return
    largest = sampled_input(batch)
    moments = moments_of([largest] if largest else [])
    is_pixels = largest is not None and largest.name == "pixel_values"
    batched = [one for one in batch.inputs if one.shape and one.shape[0] > 1]
    compared = all(one.rows_alike is not None for one in batched)
    yield FirstInputs(
        rows=len(set(batch.rows)) if batch.rows and len(batch.rows) == batch.shape[0] and compared else 0,
        all_alike=bool(batched and all(one.rows_alike for one in batched)),
        size=math.hypot(moments.mean, moments.std) if moments else None,
        is_pixel_values=is_pixels and "follows_conventions" in batch.traits,
    )


def _prints(batches: list[Batch]) -> Iterator[Event]:
    if not all(batch.samples and batch.fingerprints for batch in batches):
        return
    joined: dict[str, Any] = {}
    for name in batches[0].fingerprints or ():
        parts = [(batch.fingerprints or {})[name] for batch in batches]
        joined[name] = None if None in parts else [entry for part in parts for entry in part or ()]
    samples = np.concatenate([format.unpack(batch.samples or "", format.SAMPLE) for batch in batches])
    yield SamplePrints(samples=format.pack(samples), **joined)


def _loss_scale(batches: list[Batch]) -> Iterator[Event]:
    rows = [[one.loss, one.details.get("items"), one.details.get("mean_loss")] for one in batches]
    applied, items, means = figures = np.array(rows, float).T
    if len(batches) != batches[-1].details.get("passes") or not (np.isfinite(figures) & (figures > 0)).all():
        return
    weights = applied / means
    yield LossScale(
        passes=len(means),
        applied=float(applied.sum()),
        items=int(items.sum()),
        mean=float(np.average(means, weights=items)),
        mean_of_passes=float(means.mean()),
        misplaced=float(np.abs(weights / weights.sum() - items / items.sum()).sum() / 2),
    )
