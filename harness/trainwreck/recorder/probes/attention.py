"""Finds out what a position can read, by changing some tokens and running the model again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.batches.tensors import named_tensors, to_host, token_ids
from trainwreck.recorder.calls import Inputs
from trainwreck.recorder.guard import CannotSee
from trainwreck.recorder.observers.data.joins import find_joins, has_masked_prompts
from trainwreck.recorder.observers.data.targets import Grid, TargetsObserver, TokenTargets
from trainwreck.recorder.probes.replay import pieces, run_again, sandbox, script_changes_inputs
from trainwreck.recorder.subject import unwrap
from trainwreck.run.events.probes import AttentionLeak, JoinedRows

LAST_STEP = 4  # a run with nothing to probe by then is left alone
MAX_MICRO_BATCHES = 16
_FEATURES = 256  # of a position's output, which is as wide as the vocabulary
_OUTPUTS = ("logits", "log_probs", "0", "1")
_EXAMPLE_COLUMNS = {"messages", "conversations", "prompt"}


class AttentionObserver(TargetsObserver):
    """Makes at most four forward passes in a run, with no gradient.

    Writes `AttentionLeak` at most once for each source, and `JoinedRows` once where sequences hold several rows.
    """

    part = "attention"

    def __init__(self, run: Any) -> None:
        super().__init__(run)
        self._open = {"future", "other-row"}
        self._micro_batches = 0

    def study(self, fed: TokenTargets) -> None:
        self._micro_batches += 1
        if fed.to_decoder or not self._open or self._micro_batches > MAX_MICRO_BATCHES:
            return
        predicts_next = fed.mostly("next")
        trials = {}
        if "future" in self._open and (predicts_next or fed.mostly("same")) and (trial := _future(fed)):
            trials["future"] = (*trial, {"predicts_next": predicts_next})
        if "other-row" in self._open and predicts_next and (across := self._across_a_join(fed)):
            trials["other-row"] = across
        self._open -= trials.keys()
        if trials and not self.run.options.probes:
            raise CannotSee("the recorder's probes were switched off")
        if trials:
            self._probe(fed, trials)

    def _across_a_join(self, fed: TokenTargets) -> tuple[Grid, Grid, dict[str, Any]] | None:
        joins = find_joins(fed, self.run.tokenizer, bool(self.run.settings.get("packing")))
        for join in joins:
            before, after = _split(fed, join.sequence, join.position)
            if not (before & fed.counted).any() or not (after & fed.counted).any():
                continue
            columns = getattr(self.run.source and self.run.source.dataset, "column_names", None) or ()
            examples = has_masked_prompts(fed, joins) or not _EXAMPLE_COLUMNS.isdisjoint(columns)
            self.run.note(JoinedRows(shown_by=join.shown_by, examples=examples))
            if not examples and join.shown_by != "positions":
                self._open.discard("other-row")
                return None
            return (
                before,
                after & fed.counted,
                {"shown_by": join.shown_by, "has_mask": fed.batch.has_mask},
            )
        return None

    def _probe(self, fed: TokenTargets, trials: dict[Any, tuple[Grid, Grid, dict[str, Any]]]) -> None:
        module, inputs = fed.call.module(), fed.call.inputs
        if inputs is None or len(pieces(module, inputs)) > 1:
            raise CannotSee("the model's inputs cannot be fed to it again")
        model = unwrap(module)[0]
        exact = inputs.autocast is None and not getattr(model, "is_quantized", False)
        exact &= all(weight.dtype in (torch.float32, torch.float64) for weight in model.parameters())
        hooked = script_changes_inputs(model)
        with sandbox(model, ()), torch.no_grad():
            # Experts draw as many random numbers as they get tokens, so changed tokens would change the dropout.
            for layer in model.modules():
                layer.training &= not isinstance(layer, torch.nn.Dropout)
            usual = _outputs(module, inputs, fed.ids)
            for source, (changed, watched, details) in trials.items():
                moves = np.linalg.norm(_outputs(module, inputs, _swapped(fed, changed)) - usual, axis=-1)
                own = moves[changed & (moves > 0)]
                if not len(own) or not np.isfinite(moves[fed.counted]).all():
                    continue
                scale = float(np.median(own))
                others = fed.counted & ~changed.any(axis=1, keepdims=True)
                leak, noise = (float(moves[places].max(initial=0)) / scale for places in (watched, others))
                if hooked and leak > noise:
                    raise CannotSee("the script's own hooks may build a mask, and a probe does not run them")
                self.run.note(AttentionLeak(source=source, leak=leak, noise=noise, exact=exact, **details))

    def after_update(self, window: Any) -> None:
        if not self._open or self.run.nth_step >= LAST_STEP:
            self.sleep_until()


def _future(fed: TokenTargets) -> tuple[Grid, Grid] | None:
    """Cut among the targets, since a model may read its prompt in both directions."""
    in_text = fed.counted & ~fed.padding
    sequence = int(in_text.sum(axis=1).argmax())
    places = np.flatnonzero(in_text[sequence])
    if len(places) < 2:
        return None
    before, after = _split(fed, sequence, int(places[(len(places) - 1) // 2]) + 1)
    return after, before & in_text


def _split(fed: TokenTargets, sequence: int, position: int) -> tuple[Grid, Grid]:
    before, after = np.zeros((2, *fed.ids.shape), bool)
    before[sequence, :position] = after[sequence, position:] = True
    return before & ~fed.padding, after & ~fed.padding


def _swapped(fed: TokenTargets, places: Grid) -> Grid:
    """Other tokens of the batch in those places. Special tokens stay, since a model may act on them."""
    special = fed.special
    fixed = [token for token in (*special.reserved, special.pad) if token is not None]
    ordinary = ~np.isin(fed.ids, fixed) & ~fed.padding
    choices, which = np.unique(fed.ids[ordinary], return_inverse=True)
    others = fed.ids.copy()
    others[ordinary] = np.roll(choices, 1)[which]
    return np.where(places, others, fed.ids)


def _outputs(module: Any, inputs: Inputs, ids: Grid) -> Grid:
    """A few features of each position's output, with the model fed `ids`."""
    old = token_ids(named_tensors([*inputs.args, inputs.kwargs]))
    new = torch.as_tensor(ids, dtype=old.dtype, device=old.device)
    args = tuple(_with(value, old, new) for value in inputs.args)
    outputs = named_tensors(
        run_again(module, replace(inputs, args=args, kwargs=_with(inputs.kwargs, old, new)))
    )
    sequences, length = ids.shape
    for tensor in (outputs[name] for name in _OUTPUTS if name in outputs):
        if tensor.ndim == 2 and len(tensor) == sequences * length:
            tensor = tensor.reshape(sequences, length, -1)
        if tensor.ndim in (2, 3) and len(tensor) == sequences and tensor.shape[1] in (length, length - 1):
            tensor = tensor if tensor.ndim == 3 else tensor[..., None]
            features = to_host(tensor[..., :: tensor.shape[-1] // _FEATURES + 1])
            return np.pad(features, ((0, 0), (0, length - features.shape[1]), (0, 0)))
    raise CannotSee("the model returns no output for each position, as with a fused loss")


def _with(value: Any, old: Any, new: Any) -> Any:
    """The labels are often the very tensor of the inputs, and must not change with them."""
    if isinstance(value, Mapping):
        return {key: new if item is old and key != "labels" else item for key, item in value.items()}
    return new if value is old else value
