"""Changes one input of a model that is given several, to see that it uses it: images, audio, or masked tokens."""

import functools
import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainwreck.recorder.loop.forward_call import ForwardCall, Inputs
from trainwreck.recorder.loop.trained_model import TrainedModel, traits_of
from trainwreck.recorder.probes import pieces
from trainwreck.recorder.probes.base import Probe, excerpt, probe
from trainwreck.recorder.probes.replay import ProbesAreOff, Sandbox
from trainwreck.recorder.probes.stock import script_has_hooks
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.tensors.transfer import to_host
from trainwreck.run.measurements.agreement import InputEffect

LOOKS = (8, 12)  # by then, gates that start at zero have opened
MIN_ROWS = 4
BEYOND_DOUBT = 100  # times the noise
_CONTENT = re.compile(
    r"pixel_values\w*|images?|videos?|audios?|input_(features|values)|encoder_hidden_states"
)
_INTEGERS = ("input_ids", "decoder_input_ids", "labels")


class InputEffectObserver(Probe):
    """Writes `InputEffect` for each such input, and a second time unless its effect was plain."""

    part = "input-effect"

    def look(self, trained_model: TrainedModel, calls: list[ForwardCall]) -> None:
        run, is_due = self.run, self.run.nth_step >= LOOKS[0]
        self.sleep_until(math.inf if is_due else LOOKS[0])
        for call in calls if is_due else ():
            beside_the_text = call.fed.other_inputs if call.fed and call.fed.ids else ()
            if not run.options.may_probe and any(map(_CONTENT.fullmatch, beside_the_text)):
                raise ProbesAreOff
            if call.inputs is None:
                continue
            content, mask = _content_of(call.inputs), _padding_mask(call, call.inputs)
            if not content and mask is None:
                continue
            effects = probe(run, call, functools.partial(_effects, content, mask), [call.inputs])
            if run.nth_step < LOOKS[1] and not all(map(_is_plain, effects)):
                self.sleep_until(LOOKS[1])
            has_hooks = script_has_hooks(call.model)
            for effect in effects:
                run.note(replace(effect, hooks_left_out=has_hooks))
            return


def _is_plain(effect: InputEffect) -> bool:
    return effect.rows_moved == 1 or (effect.moved or 0) > BEYOND_DOUBT * (effect.noise or 0)


def _effects(
    content: dict[str, Any], mask: torch.Tensor | None, box: Sandbox, inputs: Inputs
) -> list[InputEffect]:
    effects = []
    if content:
        usual, again = _sums(box, inputs), _sums(box, inputs)
        for name, tensor in content.items():
            changed = _sums(box, pieces.replaced(inputs, tensor, -tensor))
            effects.append(InputEffect(name=name, moved=_move(usual, changed), noise=_move(usual, again)))
    return effects if mask is None else effects + _effect_of_the_text(box, inputs, to_host(mask) != 0)


def _content_of(inputs: Inputs) -> dict[str, Any]:
    """Not a blank image, which collators add to a batch of text. With one input alone, the outputs collapse."""
    named = inputs.named_tensors()
    floats = {name: one for name, one in named.items() if one.is_floating_point()}
    if sum(one.ndim > 1 and (name in floats or name in _INTEGERS) for name, one in named.items()) < 2:
        return {}
    content = {name: one for name, one in floats.items() if _CONTENT.fullmatch(name) and one.numel()}
    return {name: one for name, one in content.items() if to_host((one.amax(-1) > one.amin(-1)).any())}


def _sums(box: Sandbox, inputs: Inputs) -> NDArray[Any]:
    outputs = [one for one in box.run(inputs).values() if one.is_floating_point()]
    if not outputs:
        raise CannotSee("the model returns no tensor")
    sums = [to_host(torch.atleast_1d(one).sum(-1)).ravel() for one in outputs]
    return np.concatenate(sums + [excerpt(one).value.ravel() for one in outputs if one.numel() > 1])


def _move(usual: NDArray[Any], other: NDArray[Any]) -> float:
    finite = np.isfinite(usual)  # masked logits are not
    if not finite.any() or not np.array_equal(finite, np.isfinite(other)):
        return math.inf
    return float(np.abs(other[finite] - usual[finite]).max() / (np.abs(usual[finite]).max() or 1))


def _padding_mask(call: ForwardCall, inputs: Inputs) -> torch.Tensor | None:
    """Of the ids, in a classifier of the user's own. A library's model reads its mask rightly."""
    ids, is_a_classifier = pieces.ids_of(inputs), call.batch is not None and call.batch.classes is not None
    if ids is None or len(ids) < MIN_ROWS or not is_a_classifier or traits_of(call.model).follows_conventions:
        return None
    like_ids = [one for one in inputs.named_tensors().values() if one is not ids and one.shape == ids.shape]
    masks = [one for one in like_ids if len(np.unique(to_host(one))) == 2]
    return masks[0] if len(masks) == 1 else None


def _effect_of_the_text(box: Sandbox, inputs: Inputs, marked: NDArray[Any]) -> list[InputEffect]:
    """Whichever way the mask is meant, its padding is the side that holds one token. The first token may be [CLS]."""
    ids = pieces.ids_of(inputs)
    tokens = to_host(ids)
    text = marked if len(np.unique(tokens[~marked])) == 1 else ~marked
    text[:, 0] = False
    box.eval()
    changed = pieces.replaced(inputs, ids, pieces.other_tokens(tokens, text))
    outputs: list[Any] = [next(iter(box.run(one).values()), None) for one in (inputs, changed)]
    are_by_row = all(one is not None and one.shape[:1] == ids.shape[:1] for one in outputs)
    if len(np.unique(tokens[text])) < MIN_ROWS or not are_by_row:
        return []
    usual, other = (to_host(one).reshape(len(ids), -1) for one in outputs)
    return [InputEffect(name="the unmasked tokens", rows_moved=float((usual != other).any(1).mean()))]
