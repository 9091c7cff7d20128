"""Hears `from_pretrained` fill a model."""

from dataclasses import replace
from typing import Any

from trainwreck.recorder.integrations.transformers.tokenizers import vocab_size
from trainwreck.recorder.loads import compared, note_load
from trainwreck.recorder.origins import origin_of
from trainwreck.recorder.patching import Arguments, Listening
from trainwreck.recorder.recorder import Recorder


def pretrained(recorder: Recorder, call: Arguments) -> Listening:
    result = yield
    recorder.aside("loads", _describe, recorder, call["model"], result)


def _describe(recorder: Recorder, model: Any, result: Any) -> None:
    if isinstance(result, tuple):  # transformers 4
        model, missing, unexpected, mismatched = result[:4]
    else:
        missing, unexpected, mismatched = result.missing_keys, result.unexpected_keys, result.mismatched_keys
    names = {name for name, _ in model.named_parameters()}
    missing = sorted(names.intersection(missing))
    origin = origin_of(model)
    origin.fresh = {*missing, *(key if isinstance(key, str) else key[0] for key in mismatched)}
    origin.vocabulary = vocab_size(model)
    load = compared("pretrained", missing, unexpected)
    note_load(recorder, model, replace(load, tensors=len(names)), mismatched=bool(missing and unexpected))
