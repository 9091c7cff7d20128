"""Decides when a NaN is worth tracing, and says what it can where the batch cannot be run again."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from trainwreck.recorder.guard import Guard
from trainwreck.recorder.probes.nan_graph import last_sound_module
from trainwreck.recorder.probes.nan_trace import first_bad_weight, trace
from trainwreck.recorder.subject import Subject, local
from trainwreck.recorder.window import MicroBatch, Window
from trainwreck.run.events.probes import NanOrigin

MAX_TRACES = 3
# A GradScaler halves its scale on each overflow. Overflow at a scale this low is not the scale's doing.
HOPELESS_SCALE = 1.0


class NanWatch:
    def __init__(self, may_replay: bool) -> None:
        self._may_replay = may_replay
        self._traces = 0
        self._already_bad = False
        self._last_sound: str | None = None

    def before_backward(self, micro: MicroBatch, loss: Any, subject: Subject) -> None:
        """The graph is gone after this."""
        if not math.isfinite(micro.loss) and not micro.unsupervised and self._wants_a_trace():
            self._last_sound = last_sound_module(loss, subject)

    def _wants_a_trace(self) -> bool:
        return not self._already_bad and self._traces < MAX_TRACES

    def before_update(self, window: Window, guard: Guard) -> NanOrigin | None:
        origin = self.look(window, guard)
        self._already_bad = bool(_bad_passes(window)) or _has_bad_gradient(window)
        return origin

    def look(self, window: Window, guard: Guard) -> NanOrigin | None:
        """As soon as can be, while all that the script's modules depend on is as it was."""
        bad = _bad_passes(window)
        if not self._wants_a_trace() or not (bad or _has_bad_gradient(window)):
            return None
        self._already_bad = True
        self._traces += 1
        for micro in bad[:1] or window.micro_batches:
            if origin := guard("nan-trace", self._replay, micro, not bad, window.scale):
                return replace(origin, micro_batch=micro.index)
        return self._without_replay(window, bad, guard)

    def _replay(self, micro: MicroBatch, backward: bool, scale: float) -> NanOrigin | None:
        calls = [call for call in micro.calls if call.inputs is not None] if self._may_replay else []
        return next(filter(None, (trace(call, backward, scale) for call in calls)), None)

    def _without_replay(self, window: Window, bad: list[MicroBatch], guard: Guard) -> NanOrigin:
        calls = [call for micro in bad[:1] or window.micro_batches for call in micro.calls]
        replayed = self._may_replay and "nan-trace" not in guard.blind_spots and all(c.inputs for c in calls)
        if bad:
            index = bad[0].index
            if (
                replayed
                and calls
                and not any(call.loss_output == "loss" for call in calls)
                and _sound_samples(bad[0])
            ):
                return NanOrigin(stage="loss", micro_batch=index, replayed=replayed)
            return NanOrigin(
                stage="forward", micro_batch=index, replayed=replayed, after=self._last_sound or None
            )
        assert window.norms is not None
        # Backward runs from the last layer to the first, and spoils all that it reaches after the fault.
        return NanOrigin(stage="backward", tensor=window.norms.non_finite()[-1], replayed=replayed)

    def after_update(self, subject: Subject, checksum: float | None) -> NanOrigin | None:
        """Finite gradients went in, and a weight came out non-finite."""
        if checksum is None or math.isfinite(checksum) or self._already_bad:
            return None
        self._already_bad = True
        origin = first_bad_weight([(name, local(weight)) for name, weight in subject.trainable()])
        return origin and replace(origin, seen_at_once=True)


def _bad_passes(window: Window) -> list[MicroBatch]:
    """A batch with nothing to supervise is 0/0, which needs no search."""
    return [
        micro for micro in window.micro_batches if not math.isfinite(micro.loss) and not micro.unsupervised
    ]


def _has_bad_gradient(window: Window) -> bool:
    if window.scaler is not None and window.scale > HOPELESS_SCALE:
        return False
    return window.norms is not None and not math.isfinite(window.norms.total)


def _sound_samples(micro: MicroBatch) -> bool:
    return micro.samples is None or bool(np.isfinite(micro.samples.figures["loss"]).all())
