"""What the order of a step's calls did to its gradient and its schedule."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from trainwreck.run.measurements.context import Place
from trainwreck.run.measurements.scaling import Unscaling
from trainwreck.run.measurements.update import BatchesUsed, Clipping, SchedulerPace
from trainwreck.run.records.base import Event
from trainwreck.run.records.call import Call

ONLY_MEASURES = 1e6  # with a `max_norm` this large, the script only wants the norm
FIRST_STEPS = 3
Details = Mapping[str, Any]


class Calls:
    def __init__(self) -> None:
        self._backward: list[Details] = []
        self._clips = 0
        self._met: list[float] = []  # the norm that each clipping met, of those after a backward pass
        self._last_step: Call | None = None
        self._steps = 0

    def take(self, call: Call) -> Iterator[Event]:
        details = call.details
        if call.file is not None and call.line is not None and call.keywords is not None:
            yield Place(
                role=call.name, file=call.file, line=call.line, arguments=call.keywords, source=call.source
            )
        elif call.name == "backward":
            self._backward.append(details)
        elif call.name == "clip_grad_norm_" and float(details.get("max_norm", math.inf)) < ONLY_MEASURES:
            self._clips += 1
            self._met += [float(details["norm"])] if self._backward else []
        elif call.name == "step":
            self._steps += 1
            if self._steps <= FIRST_STEPS:
                yield from self._batches_used(details)
            if details["has_optimizer"]:
                yield from self._gradient(details)
                yield from self._pace(call)
            self._backward, self._clips, self._met, self._last_step = [], 0, [], call

    def _gradient(self, step: Details) -> Iterator[Event]:
        if step["norm"] is None:
            return
        norm, scale = float(step["norm"]), step["scale"]
        given = None if step["given_norm"] is None else float(step["given_norm"])  # with any loss scale in it
        if self._steps == 1 and scale is not None:
            largest = None if step["by_the_scaler"] or given is None else max([given, *self._met])
            yield Unscaling(scale=scale, by_the_scaler=step["by_the_scaler"], norm=norm, given_norm=largest)
        applied = given / scale if given is not None and step["by_the_scaler"] and scale else None
        if 0 < norm < math.inf and (self._clips or applied is not None):
            yield Clipping(
                calls=self._clips,
                in_time=len(self._met),
                with_gradients=sum(met != 0 for met in self._met),
                optimizers=step["optimizers"],
                norm=norm,
                scale=None if applied is None else scale,
                applied_norm=applied,
            )

    def _batches_used(self, step: Details) -> Iterator[Event]:
        passes = self._backward
        losses = [float(one["loss"]) for one in passes]
        # A loss of 0, as from a margin that is met, has no gradient to lose.
        zeroed = [at for at, one in enumerate(passes) if one["accumulates"] is False and any(losses[:at])]
        first_kept = max(zeroed, default=0) if step["norm"] else 0
        used = {one["batch"] for one in passes[first_kept:] if one["batch"]}
        # A loop does well to throw away a loss that is not finite.
        ran = {one["batch"] for one in passes if one["batch"] and math.isfinite(float(one["loss"]))}
        if used and len(passes) >= step["passes"]:
            yield BatchesUsed(used=len(used), discarded=len(ran - used))

    def _pace(self, call: Call) -> Iterator[Event]:
        if self._last_step is None or self._last_step.step != call.step - 1:
            return
        now, before = call.details, self._last_step.details
        as_given = {name: now[name] for name in ("peak_rate", "position", "warmup", "length", "argument")}
        has_counts = None not in (now["position"], before["position"])
        is_the_same = has_counts and now["scheduler"] == before.get("scheduler")
        advance = now["position"] - before["position"] if is_the_same else None
        yield SchedulerPace(advance=advance, passes=before["passes"], **as_given)
