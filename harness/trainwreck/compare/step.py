"""One step of both runs, as each stage gets it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from trainwreck.compare.noise import SPACING, Noise, coarsest, gaps
from trainwreck.compare.result import Difference, Stage
from trainwreck.compare.samples import Both, samples_at
from trainwreck.compare.side import Side, TensorStep

T = TypeVar("T")
CHECKSUM_SPACINGS = 64  # the checksum is a signed sum of 1,024 values, most of them below 1


@dataclass(frozen=True)
class Step:
    number: int
    old: Side
    new: Side
    noise: Noise
    thorough: bool = False  # the kept batches are read too, which is slow

    @cached_property
    def samples(self) -> Both:
        return samples_at(self.old, self.new, self.number, self.thorough)

    @cached_property
    def tensors(self) -> dict[str, tuple[TensorStep, TensorStep]]:
        """Those that both runs sampled at the same positions."""
        both = self.old.tensors(self.number), self.new.tensors(self.number)
        return paired(*both) if self.old.shards == self.new.shards else {}

    @property
    def weight_dtype(self) -> str:
        return coarsest(*self.old.weight_dtypes, *self.new.weight_dtypes)

    @property
    def checksum_rounding(self) -> float:
        return CHECKSUM_SPACINGS * SPACING[self.weight_dtype]

    def figures(self, curve: str) -> tuple[float, float] | None:
        before, after = self.old.at(curve, self.number), self.new.at(curve, self.number)
        return None if before is None or after is None else (before, after)

    def checksum_distance(self, before: float | None, after: float | None) -> float:
        """0 where one is not known, or where they are not taken over the same values."""
        if before is None or after is None or self.old.trainable_values != self.new.trainable_values:
            return 0.0
        return abs(before - after) if gaps(before, after) else 0.0

    @cached_property
    def checksum_gap(self) -> tuple[float, float]:
        """How differently the checksums move in this step: as it is, and as a share of their usual move."""
        distance = self.checksum_distance(*(side.checksum_move(self.number) for side in (self.old, self.new)))
        if not 0 < distance < math.inf:
            return (math.inf, math.inf) if distance else (0.0, 0.0)
        return distance, distance / max(self.old.usual_move(self.number), self.new.usual_move(self.number))

    def differs(self, stage: Stage, *lines: str, **details: Any) -> Difference:
        return Difference(self.number, stage, "\n".join(lines), **details)


def paired(old: Mapping[str, T], new: Mapping[str, T]) -> dict[str, tuple[T, T]]:
    return {name: (old[name], new[name]) for name in old if name in new}
