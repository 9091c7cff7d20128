"""A script can load thousands of times. This decides which loads are compared by value, and which are written."""

import itertools
import weakref
from collections import Counter
from dataclasses import replace

import torch

from trainwreck.recorder.loading.origins import origin_of, origins
from trainwreck.recorder.process.places import here
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.state.moments import note_the_state
from trainwreck.run.measurements.weights import Load, LoadedBy

MAX_COMPARISONS = 64  # for each loader
_numbers = itertools.count(1)
_comparisons = weakref.WeakKeyDictionary[Recorder, Counter[str]]()


def may_compare_values(recorder: Recorder, loader: LoadedBy) -> bool:
    """Past a limit only the names are compared, so that a script which loads at every step is not slowed."""
    counts = _comparisons.setdefault(recorder, Counter())
    counts[loader] += 1
    return counts[loader] <= MAX_COMPARISONS


def note_load(recorder: Recorder, model: torch.nn.Module, load: Load, mismatched: bool) -> None:
    """Only loads that tell something new are written."""
    note_the_state(recorder.runs, "load", model)
    mismatched |= bool(load.values and (load.values.different or load.values.renamed))
    origin = origin_of(model) if mismatched else origins.get(model)
    if origin is None or not (mismatched or origin.load_number):
        recorder.runs.note_if_new(load, (load.loader, load.inert))
        return
    origin.load_number = origin.load_number or next(_numbers)
    numbered = replace(load, model=origin.load_number)
    if mismatched or load.unexpected:
        if place := here("load", recorder.options.text):
            text = place.source[0] or None if place.source else None
            numbered = replace(numbered, file=place.file, line=place.line, text=text)
        # Each fold of a cross-validation loads one body under a new head.
        is_a_fold = load.loader == "pretrained" and not load.misnamed
        recorder.runs.note_if_new(numbered, load if is_a_fold else numbered)
    else:
        origin.load_number = None
        recorder.runs.note(numbered)
