"""One of the two recorded runs, looked up by the step numbers that the two share."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from trainwreck.analysis.settings import settings_of
from trainwreck.analysis.step_samples import figures_at
from trainwreck.compare.noise import SPACING, coarsest
from trainwreck.run.derive.updates import floats
from trainwreck.run.measurements.fingerprints import (
    MOST_SAMPLED_TENSORS,
    SAMPLED_VALUES,
    SamplePrints,
    StartingWeights,
    TensorPrints,
)
from trainwreck.run.model import EMPTY, Floats, Ints, Run
from trainwreck.run.records.state import State, common_name

RECENT_STEPS = 8
_FLAGS = {"bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class TensorStep:
    """One tensor in one step. The arrays are samples of its values."""

    norm: float | None
    gradient: Floats
    before: Floats
    after: Floats

    @property
    def moved(self) -> Floats:
        with np.errstate(invalid="ignore"):
            return self.after - self.before


class Side:
    def __init__(self, which: str, run: Run, shift: int, quotable: bool) -> None:
        """`shift` is added to the run's own step numbers. Only `quotable` tokens and labels may be shown."""
        self.which, self.run, self.shift, self.quotable = which, run, shift, quotable
        self.settings, self.steps = settings_of(run), own_steps(run) + shift
        more = {"checksum": run.ranks[0].curve("checksum"), "logged_norm": run.logged.get("grad_norm", EMPTY)}
        self._curves = {**run.curves, **more}
        self.start = next(iter(run.events_of(StartingWeights)), None)
        self._tensors = {event.step + shift: event for event in run.events_of(TensorPrints)}
        self._states = {
            one.step + shift: one for one in run.events_of(State) if one.groups and not one.sharded
        }
        self.sample_prints: dict[int, list[SamplePrints]] = {}
        for event in run.events_of(SamplePrints):
            self.sample_prints.setdefault(event.step + shift, []).append(event)
        self.fingerprinted_steps = [*self._tensors, *self.sample_prints]

        sizes = self.settings.get("trainable")
        self.weight_dtypes: list[str] = []  # of the trainable weights
        self.trainable_values: int | None = None
        if isinstance(sizes, dict):
            self.weight_dtypes = [name for name in sizes if name in SPACING]
            self.trainable_values = sum(size for size in sizes.values() if isinstance(size, int))
        # Sampled values can be compared only between runs that have as many.
        self.shards: int = self.settings["world_size"] if self.settings.get("sharded") else 1

    @property
    def precision(self) -> str:
        """The coarsest that the forward pass rounds to."""
        known = [name for name in SPACING if name == self.settings.get("precision")]
        if not known or self.settings.get("compiled"):  # its graph shows nothing
            known += [name for flag, name in _FLAGS.items() if self.settings.get(flag)]
        return coarsest(*known, *self.weight_dtypes)

    @property
    def split(self) -> tuple[int, int]:
        return len(self.run.ranks), self.micro_batches(int(self.steps[0]))

    def micro_batches(self, step: int) -> int:
        return int(figures_at(self.run.ranks[0], step - self.shift)["micro_batch"].max(initial=0)) + 1

    def at(self, curve: str, step: int) -> float | None:
        return self._curves.get(curve, EMPTY).at(step - self.shift)

    def along(self, curve: str, steps: Ints) -> Floats:
        """With NaN where it has no entry."""
        series, values = self._curves.get(curve, EMPTY), np.full(len(steps), np.nan)
        own = series.steps + self.shift
        values[np.isin(steps, own)] = series.values[np.isin(own, steps)]
        return values

    def checksum(self, step: int) -> float | None:
        """After `step`, or before the first."""
        is_first = step == self.steps[0] - 1
        return self.run.settings["first_checksum"][0] if is_first else self.at("checksum", step)

    def checksum_move(self, step: int) -> float | None:
        before, after = self.checksum(step - 1), self.checksum(step)
        return None if before is None or after is None else after - before

    def usual_move(self, step: int) -> float:
        """Of the checksum, in the steps up to `step`. A single move may be near 0 by chance."""
        moves = map(self.checksum_move, range(step - RECENT_STEPS + 1, step + 1))
        finite = [move for move in moves if move is not None and math.isfinite(move)]
        return math.hypot(*finite) / math.sqrt(len(finite)) if finite else 0.0

    def layer_norms(self, step: int) -> dict[str, float]:
        layers = self.run.layer_gradients
        row = int(np.searchsorted(layers.steps, step - self.shift)) if layers else 0
        if layers is None or step - self.shift not in layers.steps[row : row + 1]:
            return {}
        names = (common_name(f"{name}.")[:-1] for name in layers.layers)
        return dict(zip(names, layers.norms[row].tolist(), strict=True))

    def rates(self, step: int) -> dict[str, float]:
        """Of each parameter in the optimizer, where the step was sampled."""
        state = self._states.get(step)
        rates = dict(enumerate(group.get("lr") for group in state.groups)) if state else {}
        found = (
            (one.name, rates.get(one.group))
            for one in (state.tensors if state else ())
            if one.group is not None
        )
        return {common_name(name): rate for name, rate in found if rate is not None}

    def samples_every_tensor(self, step: int) -> bool:
        event = self._tensors.get(step)
        return len(event.names) < MOST_SAMPLED_TENSORS if event else self.trainable_values == 0

    def tensors(self, step: int) -> dict[str, TensorStep]:
        if (event := self._tensors.get(step)) is None:
            return {}
        try:
            packed = event.gradients, event.before, event.after
            columns: list[Any] = [floats(text).reshape(-1, SAMPLED_VALUES) for text in packed]
            rows = zip(event.names, event.norms, *columns, strict=True)
            return {common_name(name): TensorStep(*figures) for name, *figures in rows}
        except ValueError:  # edited, with its checksum renewed
            return {}


def own_steps(run: Run) -> Ints:
    """Those that every rank finished. A log has those of its loss."""
    steps = [
        np.concatenate([EMPTY.steps, *(one.steps for one in rank.curves.values())]) for rank in run.ranks
    ]
    return reduce(np.intersect1d, map(np.unique, steps)) if steps else run.curve("loss").steps
