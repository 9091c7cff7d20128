"""Runs a few samples again in eval mode, to see what each one's output depends on."""

import contextlib
import functools
import math
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainwreck.recorder.loop.forward_call import ForwardCall, Inputs
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.loop.trained_model import TrainedModel, plain_name, traits_of
from trainwreck.recorder.probes import pieces
from trainwreck.recorder.probes.base import Probe, has_exact_weights, inputs_of, probe
from trainwreck.recorder.probes.float32 import InFloat32
from trainwreck.recorder.probes.replay import Sandbox
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.records.cadence import WIDEST_GAP
from trainwreck.recorder.records.state.modules import is_batch_norm
from trainwreck.recorder.tensors.transfer import to_host
from trainwreck.run.measurements.model import OutputSpread, SampleProbe
from trainwreck.run.records.base import NAMES_KEPT

SECOND_LOOK = 32  # and then each time the steps have doubled
PIECES = (8, 2)  # samples: as many as there is room for
TINY_BATCH = 2
_FEATURES = 256
# In a layer's class name. Every nn.MultiheadAttention holds a NonDynamicallyQuantizableLinear.
_COUPLES_BY_DESIGN = re.compile("moe|expert|router|8bit|quant(?!izable)", re.IGNORECASE)
_NOT_BY_SAMPLE = "the model's inputs cannot be split into samples"


class SamplesObserver(Probe):
    """Writes `SampleProbe` once, and `OutputSpread` at each look. A language model has the attention probe."""

    part = "samples"
    _has_looked = False

    def look(self, trained_model: TrainedModel, calls: list[ForwardCall]) -> None:
        run, step = self.run, self.run.nth_step
        call = next(filter(_output_by_sample, calls), None)
        if call is None or run.settings.get("objective") not in (None, "reward"):
            self.sleep_until(math.inf if step > 1 and not self._has_looked else 2 * step)
            return
        inputs, name = inputs_of(run, call, _NOT_BY_SAMPLE), _output_by_sample(call)
        if pieces.row_count(inputs) != call.shapes[name][0]:
            raise CannotSee(_NOT_BY_SAMPLE)

        def measure(box: Sandbox, most: int) -> list[OutputSpread | SampleProbe | None]:
            samples = _Samples(box, inputs, name, call.shapes[name])
            return [samples.spread(most), None if self._has_looked else samples.surroundings(run, call)]

        for event in probe(run, call, measure, PIECES):
            run.note(event)
        self._has_looked = True
        self.sleep_until(max(SECOND_LOOK, min(2 * step, step + WIDEST_GAP)))


def _output_by_sample(call: ForwardCall) -> str:
    """The one that has a row for each, if any. The first axis may as well be time, or the nodes of a graph."""
    assert call.fed is not None
    given = call.fed.shape
    names = [name for name, shape in call.shapes.items() if shape[:1] == (given[0],)]
    if traits_of(call.model).follows_conventions:
        names = [name for name in names if name == "logits" and len(call.shapes[name]) <= 2]
    if not names:
        return ""
    shape = call.shapes[names[0]]
    if call.draw is not None and call.draw.indices is not None:
        is_square = len(shape) > 2 and shape[0] == shape[1] == (*given, 0)[1]
        is_by_sample = len(call.draw.indices) == given[0] and not (is_square and shape[0] > TINY_BATCH)
    else:
        is_by_sample = len(shape) <= 2 and (len(given) > 2 or bool(call.fed.ids and given[1] > 1))
    return names[0] if is_by_sample else ""


class _Samples:
    """Of one batch, whose output has this name and shape."""

    def __init__(self, box: Sandbox, inputs: Inputs, name: str, shape: torch.Size) -> None:
        self._box, self._name, self._shape = box, name, shape
        self._inputs = replace(inputs, autocast=None) if has_exact_weights(box.model) else inputs
        self._training_norms = [one for one in box.model.modules() if is_batch_norm(one) and one.training]
        box.eval()

    def _outputs(self, rows: list[int], length: int | None = None) -> NDArray[Any]:
        piece = pieces.rows(self._inputs, rows)
        tensor = self._box.run(pieces.prefix(piece, length) if length else piece).get(self._name)
        if tensor is not None and len(rows) == 1 and tensor.shape == self._shape[1:]:
            tensor = tensor[None]  # squeezed
        if tensor is None or tensor.shape != (len(rows), *self._shape[1:]):
            raise CannotSee("the model's output for a part of its batch is not a part of its whole output")
        flat = tensor.reshape(len(rows), -1)
        return to_host(flat[:, :: flat.shape[1] // _FEATURES | 1]).astype(np.float64)

    def spread(self, most: int) -> OutputSpread | None:
        batch, rows = self._shape[0], list(range(min(most, self._shape[0])))
        outputs, gap = self._outputs(rows), None
        if not np.isfinite(outputs).all():
            return None
        size, spread = _size(outputs), _size(outputs - outputs.mean(0))
        if self._training_norms and batch <= TINY_BATCH and size:  # too few for `surroundings` to follow
            for layer in self._training_norms:
                layer.training = True
            gap = _size(self._outputs(rows) - outputs) / size
        return OutputSpread(samples=len(rows), spread=spread, size=size, batch=batch, batch_norm_gap=gap)

    def surroundings(self, run: RunState, call: ForwardCall) -> SampleProbe | None:
        if self._shape[0] <= TINY_BATCH:
            return None
        layers = list(self._box.model.modules())
        lengths: dict[str, list[int]] = defaultdict(list)
        with self._box.hooking(functools.partial(_note_the_length, lengths), None):
            # The sample that is watched comes last, since a recurrent layer only carries things forward.
            usual, other, again = map(self._outputs, ([0, 2], [1, 2], [0, 2]))
            if lengths:
                with contextlib.suppress(CannotSee):
                    self._outputs([0, 1, 2])
        sequence_first = [
            plain_name(name) for name, seen in lengths.items() if list(dict.fromkeys(seen)) == [2, 3]
        ]
        if not np.isfinite([usual, other, again]).all():
            return None
        scale = _size(usual[0] - other[0])
        if not scale and not sequence_first:
            return None
        padded = run.guard("padding-probe", self._padding, call, scale) if scale else None
        padding, padding_of_output, alone = padded or (None, None, None)
        is_measurable = scale and not any(map(_couples, layers))
        return SampleProbe(
            neighbour=_size(usual[1] - other[1]) / scale if is_measurable else None,
            repeat=_size(usual[1] - again[1]) / (scale or math.inf),
            sequence_first=sequence_first[:NAMES_KEPT],
            padding=padding,
            padding_of_output=padding_of_output,
            alone=alone,
            drops_out=self._box.dropped_out,
            outputs_alike=not scale,
        )

    def _padding(self, call: ForwardCall, scale: float) -> tuple[float, float, float] | None:
        batch, model = call.batch, self._box.model
        is_pooled = batch is not None and len(self._shape) <= 2 and self._shape != batch.ids.shape
        # Some of transformers' encoders mix positions by convolution, and have no other way.
        if batch is None or not is_pooled or traits_of(model).reads_both_ways:
            return None
        lengths = batch.real.sum(1)
        row, length = int(lengths.argmin()), int(lengths.min())
        is_right_padded = 0 < length < batch.ids.shape[1] and batch.real[row, :length].all()
        if not is_right_padded or not pieces.can_shorten(pieces.rows(self._inputs, [row]), length):
            return None
        if not all(weight.is_floating_point() for weight in model.parameters()):
            raise CannotSee("the weights are quantized, which hides a small effect of the padding")
        with contextlib.suppress(CannotSee), InFloat32():  # a model may take one length only
            in_batch, alone = self._outputs([row, row])[0], self._outputs([row])[0]
            moved = _size(self._outputs([row], length)[0] - alone)
            return moved / scale, moved / (_size(alone) or math.inf), _size(in_batch - alone) / scale
        return None


def _note_the_length(
    lengths: dict[str, list[int]],
    name: str,
    layer: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """A layer with batch_first=False takes the batch for time if its input is as long, whatever the batch's size."""
    given: Any = next(iter([*args, *kwargs.values()]), None)
    if getattr(layer, "batch_first", None) is False and type(given) is torch.Tensor and given.ndim > 1:
        lengths[name].append(len(given))


def _couples(layer: torch.nn.Module) -> bool:
    """By design. Without running statistics, batch norm uses the batch's in eval mode too."""
    is_named_so = bool(_COUPLES_BY_DESIGN.search(type(layer).__name__))
    return is_named_so or getattr(layer, "track_running_stats", True) is False


def _size(values: NDArray[Any]) -> float:
    return float(np.sqrt(np.square(values).mean()))
