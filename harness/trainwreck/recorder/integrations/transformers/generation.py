"""Hears `generate`, and writes its prompts and its replies."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.batches.batch import HostBatch
from trainwreck.recorder.batches.tensors import Fed
from trainwreck.recorder.integrations.transformers.generation_cache import PART as CACHE
from trainwreck.recorder.integrations.transformers.generation_cache import CacheProbe
from trainwreck.recorder.integrations.transformers.tokenizers import (
    as_ids,
    end_of_turn,
    tokenizer_for,
    vocab_size,
)
from trainwreck.recorder.loop.trained_model import traits_of
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.batch.contents import tokens_of
from trainwreck.recorder.records.batch.special_tokens import special_tokens
from trainwreck.recorder.tensors.transfer import Fetched
from trainwreck.run.records.batch import Batch
from trainwreck.run.tokens import Grid

FIRST_CALLS = 4
MOST_TOKENS = 2**15
_tokenizers = weakref.WeakKeyDictionary[torch.nn.Module, Any]()  # by model


def generate(recorder: Recorder, call: Arguments) -> Listening:
    loop = recorder.loop
    names = ("inputs", "generation_config", "logits_processor", "stopping_criteria")
    model, given = call.args[0], dict(zip(names, call.args[1:], strict=False)) | call.kwargs
    run, probe = recorder.runs.last_trained() if recorder.is_free() else None, None
    if run and not loop.generating:
        probe = run.guard(CACHE, CacheProbe.start, run, model, given, partial(_setting, model, given))
    outer, loop.generating = loop.generating, True
    try:
        output = yield
    finally:
        loop.generating = outer
        if probe:
            probe.stop()
    sequences = _integers(getattr(output, "sequences", output)) if recorder.is_free() else None
    if sequences is not None:
        _describe(recorder, model, given, sequences)
        if run and probe:
            with recorder.occupied():
                run.guard(CACHE, probe.compare, sequences[0])


def _setting(model: torch.nn.Module, given: Mapping[str, Any], name: str) -> Any:
    configs = (given.get("generation_config"), model.generation_config)
    values = (given.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


def _describe(recorder: Recorder, model: torch.nn.Module, given: Mapping[str, Any], sequences: Grid) -> None:
    run = recorder.runs.last_trained()
    if not recorder.runs.is_worth_a_record(("generate", len(sequences) > 1), FIRST_CALLS):
        return
    setting, traits = partial(_setting, model, given), traits_of(model)
    prompts = _integers(given["input_ids"] if given.get("input_ids") is not None else given.get("inputs"))
    prompts = np.zeros((len(sequences), 0), np.int64) if prompts is None else prompts
    mask, labels = _integers(given.get("attention_mask")), _integers(given.get("labels"))
    mask = mask if mask is not None and mask.shape == prompts.shape else None
    fed = Fed(list(prompts.shape), 0, {}, ids=Fetched(prompts), mask=None if mask is None else Fetched(mask))
    batch = HostBatch(fed, None if labels is None else Fetched(labels), traits.encoder_decoder)
    tokenizer = _tokenizer(recorder, model)
    special = replace(
        special_tokens(tokenizer, model),
        pad=next(iter(as_ids(setting("pad_token_id"))), None),
        generation_stops=as_ids(setting("eos_token_id")),
        end_of_turn=None if tokenizer is None else end_of_turn(tokenizer),
    )
    replies = sequences[:, 1 if traits.encoder_decoder else prompts.shape[1] :]
    is_the_trained = run is not None and run.settings.get("vocab_size") == vocab_size(model)
    common = run.common_tokens if run and is_the_trained else None
    details = {
        "max_new_tokens": _whole(setting("max_new_tokens")),
        "max_length": _whole(setting("max_length")),
        "gave_max_length": given.get("max_length") is not None,
        "length": sequences.shape[1],
        "has_mask": mask is not None,
        "forces_eos": setting("forced_eos_token_id") is not None,
        "own_stopping": bool(
            given.get("stopping_criteria") or setting("stop_strings") or setting("max_time")
        ),
        "other_vocabulary": not is_the_trained,
    }
    tokens = tokens_of(batch, special, recorder.options.text, MOST_TOKENS, common, generated=replies)
    recorder.runs.note(
        Batch(phase="generate", shape=fed.shape, traits=traits.names(), tokens=tokens, details=details)
    )


def _whole(number: Any) -> int | None:
    return None if number is None else int(number)


def _integers(tensor: object) -> Grid | None:
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 2 or tensor.is_floating_point():
        return None
    return tensor.long().cpu().numpy() if tensor.numel() else None


def _tokenizer(recorder: Recorder, model: torch.nn.Module) -> Any:
    run, size = recorder.runs.last_trained(), vocab_size(model)
    if run is not None and run.tokenizer is not None and run.settings.get("vocab_size") == size:
        return run.tokenizer
    if model not in _tokenizers:  # looking for one can mean a search of the whole heap
        _tokenizers[model] = recorder.runs.tokenizer or tokenizer_for(recorder.runs, model)
    return _tokenizers[model]
