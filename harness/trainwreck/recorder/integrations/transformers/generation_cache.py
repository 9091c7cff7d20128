"""Compares the logits that `generate` gets through its key-value cache with those of one pass over the same text."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainwreck.recorder.batches.tensors import named_tensors
from trainwreck.recorder.loop.forward_call import capture_inputs
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.trained_model import is_compiled, traits_of
from trainwreck.recorder.probes.base import distance, excerpt
from trainwreck.recorder.probes.replay import ProbesAreOff, sandbox
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.tensors.transfer import Fetched, fetch
from trainwreck.run.measurements.agreement import GenerationCache

PART = "generation-cache"
CALLS = 4  # the prompt's, and three that use the cache
_TEXT_ALONE = {"inputs", "input_ids", "attention_mask", "labels", "eos_token_id", "pad_token_id"}


class CacheProbe:
    """Follows the first sequence through the first forward calls of one `generate`."""

    def __init__(self, run: RunState, model: torch.nn.Module) -> None:
        self._run, self._model, self._training = run, model, model.training
        self._calls: list[tuple[Fetched, Fetched]] = []  # the ids that were fed, and the last logits
        self._mask: Fetched | None = None
        self._hook = model.register_forward_hook(self._hear, with_kwargs=True)

    @classmethod
    def start(
        cls, run: RunState, model: torch.nn.Module, given: Mapping[str, Any], setting: Callable[[str], Any]
    ) -> "CacheProbe | None":
        """Once in each of the model's modes, for plain decoding of text."""
        tensors = {name for name, value in given.items() if isinstance(value, torch.Tensor)}
        is_text = tensors <= _TEXT_ALONE and given.get("past_key_values") is None
        is_plain = is_text and setting("num_beams") in (None, 1)
        if not is_plain or not traits_of(model).causal or (PART, model.training) in run.done_once:
            return None
        if not run.options.may_probe:
            raise ProbesAreOff
        if is_compiled(model) or setting("cache_implementation") not in (None, "dynamic"):
            raise CannotSee("`generate` may compile the model, and so its calls are not followed")
        run.done_once.add((PART, model.training))
        return cls(run, model)

    def _hear(self, _model: torch.nn.Module, _args: object, kwargs: dict[str, Any], output: object) -> None:
        if len(self._calls) < CALLS and not torch.compiler.is_compiling():
            self._run.guard(PART, self._keep, kwargs.get("input_ids"), kwargs.get("attention_mask"), output)

    def _keep(self, ids: torch.Tensor | None, mask: torch.Tensor | None, output: object) -> None:
        logits = named_tensors(output).get("logits")
        if ids is not None and logits is not None and logits.ndim == 3:
            if not self._calls and isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
                self._mask = fetch(mask[0])
            self._calls.append((fetch(ids[0]), excerpt(logits[0, -1])))

    def stop(self) -> None:
        self._hook.remove()

    def compare(self, sequence: NDArray[Any]) -> None:
        """`sequence` is the first that was returned. Speculative and guided decoding feed other tokens than it has."""
        run, model, fed = self._run, self._model, [ids.value for ids, _ in self._calls]
        if len(fed) < 2 or run.trained_model is None or any(len(ids) != 1 for ids in fed[1:]):
            return
        text = np.concatenate(fed)
        real = np.ones(len(fed[0]), bool) if self._mask is None else self._mask.value != 0
        start = int(real.argmax())
        if not np.array_equal(text, sequence[: len(text)]) or not real[start:].all():
            return
        can_keep = "logits_to_keep" in inspect.signature(model.forward).parameters
        budget = run.memory.budget(run.trained_model, sys.maxsize, False)
        with sandbox(model, run, budget) as box:
            box.eval()
            ids = torch.tensor(text[None, start:], device=model.device)
            kwargs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
            inputs = capture_inputs((), kwargs | ({"logits_to_keep": len(fed)} if can_keep else {}))
            assert inputs is not None
            fresh = box.run(inputs)["logits"][0, -len(fed) :]
            live = [logits.value for _, logits in self._calls]
            errors = [distance(one, excerpt(other).value) for one, other in zip(live, fresh, strict=True)]
        if np.isfinite(errors).all():
            found = GenerationCache(
                first_token=errors[0],
                later_token=float(np.median(errors[1:])),
                training=self._training,
                checkpointing=any(vars(one).get("gradient_checkpointing") for one in model.modules()),
            )
            run.note(found)
