"""What one micro-batch teaches: the token that the loss expects of each position."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainwreck.recorder.batches.batch import IGNORED, Batch
from trainwreck.recorder.batches.tensors import to_host
from trainwreck.recorder.calls import Call
from trainwreck.recorder.graph import nodes_below
from trainwreck.recorder.observers.base import Observer
from trainwreck.recorder.observers.data.special_tokens import SpecialTokens, special_tokens
from trainwreck.recorder.subject import is_causal, is_encoder_decoder, unwrap

Grid = NDArray[Any]

NO_TOKEN = -1
MIN_COMPARED = 4
AGREEING_SHARE = 0.9
_SEARCHED_NODES = 48
_NO_REDUCTION = 0


@dataclass(eq=False)
class TokenTargets:
    """Grids are sequences by positions. For an encoder-decoder, they are those of the decoder."""

    call: Call
    batch: Batch
    special: SpecialTokens
    causal: bool  # by transformers' word; a model of the user's own is not known to be
    to_decoder: bool
    ids: Grid
    targets: Grid  # what the output at a position is scored against, or IGNORED

    @cached_property
    def counted(self) -> Grid:
        return self.targets != IGNORED

    @cached_property
    def padding(self) -> Grid:
        """What the attention mask hides, and runs of the pad token at either end."""
        hidden = self.ids == IGNORED if self.to_decoder else ~self.batch.real
        pads = (self.ids == self.special.pad) | hidden
        leading = np.logical_and.accumulate(pads, axis=1)
        trailing = np.logical_and.accumulate(pads[:, ::-1], axis=1)[:, ::-1]
        # Where the pad token is also BOS or EOS, the one next to the text is no padding.
        if self.special.pad == self.special.bos or self.to_decoder:
            leading &= ahead(leading, 1, False)
        if self.special.pad == self.special.eos:
            trailing = trailing & np.pad(trailing[:, :-1], ((0, 0), (1, 0)))
        return hidden | leading | trailing

    @cached_property
    def rows(self) -> list[tuple[int, int, int]]:
        """Sequence, start and end of each document, without its padding."""
        whole = [(sequence, 0, self.ids.shape[1]) for sequence in range(len(self.ids))]
        found = []
        for sequence, start, end in whole if self.to_decoder else self.batch.bounds():
            real = np.flatnonzero(~self.padding[sequence, start:end])
            if len(real):
                found.append((sequence, start + int(real[0]), start + int(real[-1]) + 1))
        return found

    @cached_property
    def offsets(self) -> dict[str, int]:
        """How many targets equal the input at their own position, at the next, and at the one after.

        A target among equal inputs fits several, and is left out.
        """
        same, following, later = self.ids, ahead(self.ids, 1), ahead(self.ids, 2)
        clear = self.counted & (following != same) & (following != later) & (later != same)
        clear &= following != NO_TOKEN
        if self.special.mask is not None:  # a masked token is there to be guessed
            clear &= (same != self.special.mask) & (following != self.special.mask)
        targets = self.targets[clear]
        return {
            "compared": len(targets),
            "same": int((targets == same[clear]).sum()),
            "next": int((targets == following[clear]).sum()),
            "later": int((targets == later[clear]).sum()),
        }

    def mostly(self, offset: str) -> bool:
        return self.offsets[offset] >= max(AGREEING_SHARE * self.offsets["compared"], MIN_COMPARED)

    @property
    def generative(self) -> bool:
        return self.causal or self.to_decoder or self.mostly("next")


def ahead(grid: Grid, places: int, fill: Any = NO_TOKEN) -> Grid:
    moved = np.full_like(grid, fill)
    moved[:, : max(grid.shape[1] - places, 0)] = grid[:, places:]
    return moved


def cross_entropies(loss: Any, limit: int = _SEARCHED_NODES) -> list[Any]:
    """The autograd nodes whose targets can be read. Reading a checkpointed tensor would recompute it."""
    if getattr(loss, "grad_fn", None) is None:
        return []
    nodes = [node for node in nodes_below(loss, limit) if node.name().startswith("NllLoss")]
    return [node for node in nodes if getattr(node._raw_saved_target, "unpack_hook", None) is None]


class TargetsObserver(Observer):
    """Hands `study` each micro-batch of tokens, after its backward pass."""

    def __init__(self, run: Any) -> None:
        super().__init__(run)
        self._given_labels: weakref.WeakSet[Call] = weakref.WeakSet()
        self._tokens: TokenTargets | None = None
        self._about_model: tuple[SpecialTokens, bool] | None = None

    def study(self, tokens: TokenTargets) -> None:
        raise NotImplementedError

    def after_forward(self, window: Any, call: Call, outputs: Mapping[str, Any]) -> None:
        if "loss" in outputs or "label_mask" in outputs:
            self._given_labels.add(call)

    def before_backward(self, window: Any, calls: list[Call], loss: Any) -> None:
        fed = [(call, call.batch) for call in calls if call.batch is not None]
        # With two batches behind one loss, there is no telling whose targets are whose.
        self._tokens = self._read(*fed[0], loss) if len(fed) == 1 else None

    def after_backward(self, window: Any) -> None:
        tokens, self._tokens = self._tokens, None
        if tokens is not None:
            self.study(tokens)

    def _read(self, call: Call, batch: Batch, loss: Any) -> TokenTargets | None:
        model = unwrap(call.module())[0]
        self._about_model = self._about_model or (special_tokens(self.run.tokenizer, model), is_causal(model))
        special, causal = self._about_model
        decoder_ids = _decoder_ids(batch) if is_encoder_decoder(model) else None
        ids = (batch.ids if decoder_ids is None else decoder_ids).astype(np.int64)
        if ids.shape[1] < 2:
            return None

        def with_targets(targets: Grid) -> TokenTargets:
            return TokenTargets(call, batch, special, causal, decoder_ids is not None, ids, targets)

        nodes = [] if self.run.settings.get("objective") else cross_entropies(loss)
        grids = [grid for node in nodes if (grid := _targets_of(node, ids.shape)) is not None]
        if grids:  # an auxiliary head may look further ahead than the main one
            return with_targets(max(grids, key=lambda grid: with_targets(grid).offsets["next"]))
        if self._follows_convention(call) and batch.labels is not None and batch.labels.shape == ids.shape:
            labels = batch.labels.astype(np.int64)
            return with_targets(ahead(labels, 1, IGNORED) if causal else labels)
        return with_targets(np.full_like(ids, IGNORED))

    def _follows_convention(self, call: Call) -> bool:
        """A fused or smoothed loss hides its targets, and takes them from the labels as transformers does."""
        settings = self.run.settings
        from_the_model = call in self._given_labels and call.loss_output != "logits"
        known_model = hasattr(unwrap(call.module())[0], "can_generate")
        smoothed = bool(settings.get("label_smoothing_factor"))
        return known_model and (from_the_model or smoothed) and not settings.get("objective")


def _decoder_ids(batch: Batch) -> Grid | None:
    if batch.decoder_ids is not None or not batch.has_target or batch.labels is None:
        return batch.decoder_ids
    return np.pad(batch.labels[:, :-1], ((0, 0), (1, 0)), constant_values=NO_TOKEN)


def _targets_of(node: Any, shape: tuple[int, ...]) -> Grid | None:
    sequences, length = shape
    width, rest = divmod(node._saved_target.numel(), sequences)
    if rest or width not in (length, length - 1) or width == 1:
        return None
    targets, ignored = to_host(node._saved_target).reshape(sequences, width), node._saved_ignore_index
    left_out = targets == (ignored - 2**64 if ignored >= 2**63 else ignored)
    if node._saved_weight is not None:
        left_out |= to_host(node._saved_weight)[np.where(left_out, 0, targets)] == 0
    grid = np.full(shape, IGNORED, np.int64)
    grid[:, :width] = np.where(left_out, IGNORED, targets)

    def drop_unweighted(gradients: tuple[Any, ...]) -> None:
        if gradients[0] is not None:
            grid[:, :width][to_host(gradients[0]).reshape(sequences, width) == 0] = IGNORED

    if node._saved_reduction == _NO_REDUCTION:  # the script may mask the losses itself; the gradient tells
        node.register_prehook(drop_unweighted)
    return grid
