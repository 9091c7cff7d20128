"""Finds out what a position can read, by changing some tokens and running a piece of the batch again."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.loop.forward_call import ForwardCall, Inputs
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.loop.trained_model import traits_of
from trainwreck.recorder.probes import pieces
from trainwreck.recorder.probes.base import has_exact_weights, inputs_of, probe
from trainwreck.recorder.probes.joins import find_joins, has_masked_prompts
from trainwreck.recorder.probes.memory import NoRoom
from trainwreck.recorder.probes.replay import ProbesAreOff, Sandbox
from trainwreck.recorder.probes.stock import script_has_hooks
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.records.batch.targets import TargetsObserver, TokenTargets
from trainwreck.recorder.tensors.transfer import to_host
from trainwreck.run.measurements.probes import AttentionLeak, JoinedRows
from trainwreck.run.tokens import Grid

LAST_STEP = 4  # a run with nothing to probe by then is left alone
MAX_MICRO_BATCHES = 16
SPANS = (32, 8, 2)  # how many targets are watched: as many as there is room for
_FEATURES = 256  # of a position's output, which is as wide as the vocabulary
_OUTPUTS = ("logits", "log_probs", "0", "1")
_ASK_FOR_A_LOSS = ("labels", "shift_labels", "fused_lm_head", "skip_logits")
_NO_MOVE = "the model's outputs were not finite, or did not move when its inputs were changed"


class _NoOutput(CannotSee):
    def __init__(self) -> None:
        super().__init__("the model returns no output for each position, as with a fused loss")


@dataclass(frozen=True)
class _Trial:
    """Changes the tokens before a `join` or, with none, the later ones of a sequence."""

    fed: TokenTargets
    step: int
    sequence: int
    details: dict[str, Any]  # of its `AttentionLeak`
    join: int | None = None

    def places(self, span: int) -> tuple[Grid, Grid, Grid]:
        """Positions in the sequence: those to change, those that should not notice, and some after both."""
        text = np.flatnonzero(~self.fed.padding[self.sequence])
        if self.join is not None:
            after = text[self.fed.counted[self.sequence, text] & (text >= self.join)]
            watched = after[: min(span, (len(after) + 1) // 2)]
            return text[text < self.join][-2 * span :], watched, text[text > watched[-1]][: 2 * span]
        # The cut is among the targets, since a model may read its prompt in both directions.
        targets = _targets_of_first_row(self.fed, self.sequence)
        watched = targets[: min(span, (len(targets) + 1) // 2)]
        return text[(text > watched[-1]) & (text <= targets[-1] + 1)][:span], watched, text[:0]

    def piece(self, inputs: Inputs, span: int) -> tuple[Inputs, int]:
        """As little of the batch as holds those places, and the sequence's row in it."""
        (changed, watched, later), row, rows = self.places(span), self.sequence, len(self.fed.ids)
        if not len(changed):
            raise CannotSee(_NO_MOVE)
        if pieces.row_count(inputs) == rows:
            # A twin that stays as it is feels all that couples a batch. Flash attention packs a batch of one only.
            twins = [row, row] if rows > 1 or self.join is None else [row]
            inputs, row, rows = pieces.rows(inputs, twins), 0, len(twins)
        if rows == 1 and not len(later):
            raise CannotSee(
                "a batch of one, which cannot be doubled, leaves no way to measure the probe's own noise"
            )
        last = int(max(changed[-1], watched[-1], *(later if rows == 1 else ())))
        return pieces.prefix(inputs, last + 2) if pieces.can_shorten(inputs) else inputs, row

    def measure(self, box: Sandbox, attempt: tuple[Inputs, int]) -> AttentionLeak:
        (inputs, row), (changed, watched, later) = self.piece(*attempt), self.places(attempt[1])
        # Experts draw as many random numbers as they get tokens, so changed tokens would change the dropout.
        for layer in box.model.modules():
            layer.training &= not isinstance(layer, torch.nn.Dropout)
        ids, usual, others = pieces.ids_of(inputs), _features(box, inputs), _other_tokens(self.fed)

        def moves(places: Grid) -> Grid:
            tokens = to_host(ids)
            tokens[row, places] = others[self.sequence, places]
            return np.linalg.norm(_features(box, pieces.replaced(inputs, ids, tokens)) - usual, axis=-1)

        moved = moves(changed)
        leak, own = float(moved[row, watched].max()), moved[row, changed][moved[row, changed] > 0]
        noises = [np.delete(moved, row, axis=0)[:, watched].max(initial=0)]
        if leak:  # outputs that kept every bit have no noise
            idle = [changed[:0], later] if len(ids) == 1 else [changed[:0]]
            noises += [moves(places)[row, watched].max() for places in idle]
        noise, scale = float(np.max(noises)), float(np.median(own)) if len(own) else 0.0
        if not scale or not np.isfinite([leak, noise, scale]).all():
            raise CannotSee(_NO_MOVE)
        # accelerate enters autocast inside `forward`, so only the operations tell.
        exact = not box.rounded and has_exact_weights(box.model)
        return AttentionLeak(
            step=self.step, leak=leak / scale, noise=noise / scale, exact=exact, **self.details
        )


class AttentionObserver(TargetsObserver):
    """Writes `AttentionLeak` at most once for each source, and `JoinedRows` once where sequences hold several rows.

    Each takes two short forward passes with no gradient. Where an output moves, the first is made again. A change
    that cannot matter shows how far quantization or experts couple the tokens of a batch.
    """

    part = "attention"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._open = {"future", "other-row"}
        self._micro_batches = 0
        self._waiting: list[_Trial] = []  # for the room that the gradients leave when they are freed

    def study(self, fed: TokenTargets) -> None:
        self._micro_batches += 1
        if fed.to_decoder or self._micro_batches > MAX_MICRO_BATCHES:
            return
        trials = list(filter(None, [self._into_the_future(fed), self._across_a_join(fed)]))
        if trials and not self.run.options.may_probe:
            raise ProbesAreOff
        for trial in trials if fed.call.inputs or fed.is_last else ():
            self._open.discard(trial.details["source"])
            try:
                self._probe(trial)
            except NoRoom:
                self._waiting.append(trial)

    def _into_the_future(self, fed: TokenTargets) -> _Trial | None:
        if "future" not in self._open or not (fed.mostly("next") or fed.mostly("same")):
            return None
        counts = [min(len(_targets_of_first_row(fed, row)), 2 * SPANS[0]) for row in range(len(fed.ids))]
        details = {"source": "future", "predicts_next": fed.mostly("next")}
        return _Trial(fed, self.run.next_step, int(np.argmax(counts)), details) if max(counts) >= 2 else None

    def _across_a_join(self, fed: TokenTargets) -> _Trial | None:
        if "other-row" not in self._open or not fed.mostly("next"):
            return None
        shown_by, joins = find_joins(fed, self.run.tokenizer, bool(self.run.settings.get("packing")))
        for sequence, position in joins:
            targets = (fed.counted & ~fed.padding)[sequence]
            if targets[:position].any() and targets[position:].any():
                examples = has_masked_prompts(fed, joins) or self.run.driver.trains_on_examples()
                self.run.note(JoinedRows(shown_by=shown_by, examples=examples))
                if examples or shown_by == "positions":
                    details = {"source": "other-row", "shown_by": shown_by, "has_mask": fed.batch.has_mask}
                    return _Trial(fed, self.run.next_step, sequence, details, position)
                self._open.discard("other-row")
                break
        return None

    def _probe(self, trial: _Trial) -> None:
        call = trial.fed.call
        inputs = inputs_of(self.run, call, "the model's inputs cannot be fed to it again")
        ways, model = [inputs], call.model
        if traits_of(model).follows_conventions:
            # The logits tell most. A fused loss may tell nothing, but it fits where a long prompt's logits do not.
            no_loss = pieces.without(inputs, _ASK_FOR_A_LOSS)
            ways = [no_loss, inputs] if trial.fed.has_fused_loss else [no_loss]
        found = probe(self.run, call, trial.measure, list(itertools.product(ways, SPANS)), _NoOutput)
        if found.leak > found.noise and script_has_hooks(model, ["_forward_pre_hooks"]):
            raise CannotSee("the script's own hooks may build a mask, and a probe does not run them")
        self.run.note(found)

    def _probe_the_waiting(self) -> None:
        while self._waiting:
            self._probe(self._waiting[0])
            del self._waiting[0]

    def before_forward(self, step_state: StepState, call: ForwardCall) -> None:
        self._probe_the_waiting()

    def after_update(self, step_state: StepState) -> None:
        with contextlib.suppress(NoRoom):  # a trainer has freed them by now, and this may be its last step
            self._probe_the_waiting()
        if not self._waiting and (not self._open or self.run.nth_step >= LAST_STEP):
            self.sleep_until()

    def end(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting and self.part not in self.run.guard.blind_spots:
            raise NoRoom


def _targets_of_first_row(fed: TokenTargets, sequence: int) -> Grid:
    """Of the first document alone, which needs none of a packed batch's bounds."""
    end = next((end for row, _, end in fed.rows if row == sequence), 0)
    return np.flatnonzero(fed.counted[sequence, :end] & ~fed.padding[sequence, :end])


def _other_tokens(fed: TokenTargets) -> Grid:
    """Special tokens stay, since a model may act on them."""
    fixed = [token for token in (*fed.special.reserved, fed.special.pad) if token is not None]
    return pieces.other_tokens(fed.ids, ~np.isin(fed.ids, fixed) & ~fed.padding)


def _features(box: Sandbox, inputs: Inputs) -> Grid:
    """A few of each position's output."""
    outputs, (sequences, length) = box.run(inputs), pieces.ids_of(inputs).shape
    for tensor in (outputs[name] for name in _OUTPUTS if name in outputs):
        if tensor.ndim == 2 and len(tensor) == sequences * length:
            tensor = tensor.reshape(sequences, length, -1)
        if tensor.ndim == 3:
            tensor = tensor[:, traits_of(box.model).virtual_tokens :]
        if tensor.ndim in (2, 3) and len(tensor) == sequences and tensor.shape[1] in (length, length - 1):
            tensor = torch.atleast_3d(tensor)
            features = to_host(tensor[..., :: tensor.shape[-1] // _FEATURES + 1])
            return np.pad(features, ((0, 0), (0, length - features.shape[1]), (0, 0)))
    raise _NoOutput
