"""A step's samples. Where a rank's batch was not kept, its rows and figures still are."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trainwreck.run.format import MEASURED, PER_SEQUENCE, UNKNOWN
from trainwreck.run.model import Rank, Run
from trainwreck.run.samples import Sample

NOT_KEPT = "it was not identified, and the batch was not kept"


def with_bare_samples(run: Run, step: int, kept: Sequence[Sample]) -> Sequence[Sample]:
    """`kept`, and the other ranks' samples without their text. Largest share of the loss first."""
    keeping = {sample.rank for sample in kept}
    entries = [
        (rank.rank, entry) for rank in run.ranks if rank.rank not in keeping for entry in _at(rank, step)
    ]
    if not entries:
        return kept
    per_sequence = any(entry["flags"] & PER_SEQUENCE for _, entry in entries)

    def cost(sample: Sample) -> float:
        if sample.loss is None or math.isnan(sample.loss):
            return 0.0 if sample.loss is None else math.inf
        return sample.loss * (1 if per_sequence else sample.supervised_tokens or 0)

    samples = sorted([*kept, *(_bare(rank, entry) for rank, entry in entries)], key=cost, reverse=True)
    total = sum(filter(math.isfinite, map(cost, samples)))
    return [
        replace(s, share=cost(s) / total if total and s.loss is not None and math.isfinite(s.loss) else None)
        for s in samples
    ]


def _at(rank: Rank, step: int) -> NDArray[np.void]:
    steps = rank.samples["step"]  # not contiguous, so numpy's own search would copy all of it
    return rank.samples[bisect_left(steps, step) : bisect_right(steps, step)]


def _bare(rank: int, entry: np.void) -> Sample:
    row, supervised = int(entry["row"]), int(entry["supervised"])
    return Sample(
        rank=rank,
        micro_batch=int(entry["micro_batch"]),
        row=None if row == UNKNOWN else row,
        row_note=NOT_KEPT if row == UNKNOWN else None,
        loss=float(entry["loss"]) if entry["flags"] & MEASURED and supervised else None,
        share=None,
        supervised_tokens=None if supervised == UNKNOWN else supervised,
        length=int(entry["length"]),
        text=None,
    )
