"""Checks that a frozen output head can tell apart the special tokens that it is asked to write."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import is_sharded, plain_name
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.records.batch.targets import TargetsObserver, TokenTargets
from trainwreck.run.measurements.data import OutputRow, OutputRows

MAX_TOKENS = 16
LAST_STEP = 4
_SAMPLED_ROWS = 1024
_MIN_ROWS_AT_ONCE = 64


class TokenRowsObserver(TargetsObserver):
    """Writes `OutputRows` once, for a model that predicts tokens."""

    part = "output-rows"
    _done = False

    def study(self, fed: TokenTargets) -> None:
        if self._done or not fed.generative or not fed.counted.any():
            return
        self._done, model = True, fed.call.model
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        if head is None:
            raise CannotSee("the model does not say which layer is its output head")
        if any(weight.requires_grad for weight in head.parameters()):
            self.run.note(OutputRows(frozen=False, module=None, tokens=[]))
            return
        weight = head.weight
        is_whole = isinstance(weight, torch.nn.Parameter) and not is_sharded(weight)  # FSDP1 leaves a view
        if not is_whole or weight.is_meta or weight.ndim != 2 or not weight.is_floating_point():
            raise CannotSee("the output head is sharded, offloaded or quantized")
        wanted = fed.targets[fed.counted & ~fed.padding]
        special = set(fed.special.reserved) - {fed.special.pad} | set(fed.special.stops)
        common = Counter(wanted[np.isin(wanted, list(special))].tolist()).most_common(MAX_TOKENS)
        distances = _distances(weight, [token for token, _ in common], self.run.memory.spare)
        tokens = [
            OutputRow(id=token, name=self._name_of(token), targets=count, **found)
            for (token, count), found in zip(common, distances, strict=True)
        ]
        name = next((name for name, module in model.named_modules() if module is head), "lm_head")
        self.run.note(OutputRows(frozen=True, module=plain_name(name), tokens=tokens))

    def _name_of(self, token: int) -> str | None:
        tokenizer = self.run.tokenizer if self.run.options.text else None
        return None if tokenizer is None else tokenizer.convert_ids_to_tokens(token)

    def after_update(self, step_state: StepState) -> None:
        if self._done or self.run.nth_step >= LAST_STEP:
            self.sleep_until()


@torch.no_grad()
def _distances(weight: torch.Tensor, tokens: list[int], spare_bytes: int) -> list[dict[str, Any]]:
    if not tokens:
        return []
    at_once = max(spare_bytes // (16 * max(weight.shape[1], len(tokens))), _MIN_ROWS_AT_ONCE)
    sample = weight[:: len(weight) // min(_SAMPLED_ROWS, at_once) + 1].float()
    mean = sample.mean(dim=0)
    usual = (sample - mean).norm(dim=1).median()
    rows = weight[tokens].float()
    # About the mean, so that what all rows share does not swallow the digits of their differences.
    between = (torch.cdist(rows - mean, part.float() - mean) for part in weight.split(at_once))
    closest = torch.cat([part.topk(min(2, part.shape[1]), largest=False).values for part in between], dim=1)
    nearest = closest.sort(dim=1).values[:, 1]  # after the row itself
    found = torch.stack([nearest, (rows - mean).norm(dim=1), rows.norm(dim=1)], dim=1) / usual
    return [dict(zip(("to_nearest", "to_mean", "to_zero"), row, strict=True)) for row in found.tolist()]
