"""Compares each micro-batch's targets with its inputs, at the first steps and then ever more sparsely."""

import sys
from dataclasses import asdict
from typing import Any

from trainwreck.recorder.batches.batch import IGNORED
from trainwreck.recorder.batches.collation import GivenLabels, given_labels
from trainwreck.recorder.batches.draws import Draw
from trainwreck.recorder.observers.data import counts
from trainwreck.recorder.observers.data.special_tokens import adds_bos
from trainwreck.recorder.observers.data.targets import TargetsObserver, TokenTargets
from trainwreck.recorder.subject import is_encoder_decoder, unwrap
from trainwreck.run.events.data import Collation, Labels

FIRST_STEPS = 2
FIRST_ROWS = 32  # small batches are followed until so many rows were seen
MAX_MICRO_BATCHES = 16


class LabelsObserver(TargetsObserver):
    """Writes `Labels` for each step that it looks at, and `Collation` once where rows bring labels."""

    part = "labels"

    def __init__(self, run: Any) -> None:
        super().__init__(run)
        self._sums: dict[str, Any] = {}
        self._micro_batches = self._rows_seen = 0
        self._about: dict[str, Any] = {}
        self._collation_seen = False

    def study(self, tokens: TokenTargets) -> None:
        self._micro_batches += 1
        if self._micro_batches > MAX_MICRO_BATCHES:
            return
        model, tokenizer = unwrap(tokens.call.module())[0], self.run.tokenizer
        self._about = self._about or {
            "causal": tokens.causal,
            "library_model": hasattr(model, "can_generate"),
            "to_decoder": tokens.to_decoder,
            "has_stop": bool(tokens.special.stops),
            "adds_bos": adds_bos(tokenizer),
            "generative": False,
        }
        self._about["generative"] |= tokens.generative
        inputs = counts.input_counts(tokens, _reads_both_ways(model))
        for name, count in (inputs | counts.target_counts(tokens) | counts.ending_counts(tokens)).items():
            self._sums[name] = self._sums[name] + count if name in self._sums else count
        self._rows_seen += len(tokens.rows)
        if not self._collation_seen and tokens.causal and tokens.call.draw is not None:
            self._note_collation(tokens, tokens.call.draw)

    def _note_collation(self, tokens: TokenTargets, draw: Draw) -> None:
        given, batch = draw.given_labels or _read_again(draw), tokens.batch
        if given and batch.labels is not None and batch.labels.shape == batch.ids.shape:
            self._collation_seen = True
            fed = (batch.labels != IGNORED) & ~tokens.padding
            copies = fed & (batch.labels == batch.ids)
            self.run.note(Collation(**asdict(given), fed_labels=int(fed.sum()), fed_copies=int(copies.sum())))

    def after_update(self, window: Any) -> None:
        nth = self.run.nth_step
        if self._sums:
            self._sums["lengths"] = self._sums["lengths"][: counts.MAX_LENGTHS]
            self.run.note(Labels(**self._about, **self._sums))
        if nth >= FIRST_STEPS and (self._rows_seen >= FIRST_ROWS or nth >= FIRST_ROWS):
            self._collation_seen = True
            self.sleep_until(2 ** nth.bit_length())
        self._sums, self._micro_batches = {}, 0


def _reads_both_ways(model: Any) -> bool:
    auto = sys.modules.get("transformers.models.auto.modeling_auto")
    config = getattr(model, "config", None)
    is_encoder = getattr(config, "model_type", None) in getattr(auto, "MODEL_FOR_MASKED_LM_MAPPING_NAMES", ())
    return is_encoder_decoder(model) or (is_encoder and not getattr(config, "is_decoder", False))


def _read_again(draw: Draw) -> GivenLabels | None:
    """For rows that a worker process collated. Only stored rows are read: a data set's own code may have state."""
    dataset, library = draw.dataset, sys.modules.get("datasets")
    if draw.indices is None:
        return None
    if type(dataset) is getattr(library, "Dataset", None) and dataset.format["type"] != "custom":
        columns = [name for name in ("input_ids", "labels", "attention_mask") if name in dataset.column_names]
        if "labels" not in columns:
            return None
        dataset = dataset.with_format(None, columns=columns)
    elif type(dataset) is not list:
        return None
    return given_labels([dataset[index] for index in draw.indices])
