"""Where a run's first NaN was made, what the log showed of it, and whether it was thrown away."""

import math
from typing import Any, get_args

import numpy as np

from trainwreck.detectors.base import PLAIN_RUN, NotChecked, RunView
from trainwreck.detectors.evidence import rows_of
from trainwreck.run.model import Rank
from trainwreck.run.records.gradients import NanOrigin, Stage
from trainwreck.run.records.progress import KeptBatch, Log
from trainwreck.run.records.settings import Settings

NAN_EVIDENCE = (Log, Settings, NanOrigin, KeptBatch)
DROPPED = "The update was skipped or repaired: the sampled weights stayed finite."
MOST_IN_A_ROW = 2
MOST_SHARE = 0.25  # of the steps


def nans_were_dropped(run: RunView, first_step: int) -> bool:
    """Only a recording shows it, once the step of the first NaN is over."""
    return bool(run.ranks) and run.last_step >= first_step and all(map(_goes_on, run.ranks))


def _goes_on(rank: Rank) -> bool:
    loss, norm, checksums = rank.curve("loss"), rank.curve("grad_norm"), rank.curve("checksum").values
    bad = ~np.isfinite(loss.values)
    is_few = bad.sum() <= max(MOST_IN_A_ROW, MOST_SHARE * len(bad)) and not bad.all()
    if np.isin(loss.steps[bad], norm.steps[np.isfinite(norm.values)]).any():
        return False  # a NaN loss can have a finite gradient, which nothing holds back
    bad |= np.isin(loss.steps, norm.steps[~np.isfinite(norm.values)])
    # Sharded weights have no checksum, so it takes a later step to tell.
    is_over = not bad[-1 - (MOST_IN_A_ROW if len(checksums) else 0) :].all()
    return bool(is_few and is_over and np.isfinite(checksums).all())


def first_nan_origin(run: RunView) -> NanOrigin | None:
    """One rank's NaN reaches the others through their gradients, so the earliest pass is the true origin."""

    def order(event: NanOrigin) -> tuple[int, bool, int, bool]:
        return event.step, event.seen_at_once, get_args(Stage).index(event.stage), event.module is None

    if not len(run.curve("loss")):
        raise NotChecked("No loss was seen.", "Call backward() on a scalar loss.")
    origins = run.events_of(NanOrigin)
    if not origins and any(map(_has_unexplained_nan, run.ranks)):
        raise NotChecked("A loss was NaN or infinite, and it was not traced.", PLAIN_RUN)
    return min(origins, key=order, default=None)


def _has_unexplained_nan(rank: Rank) -> bool:
    """A batch with nothing to supervise is 0/0, which the recorder does not trace."""
    loss, samples = rank.curve("loss"), rank.samples
    bad = loss.steps[~np.isfinite(loss.values)]
    return bool(len(bad)) and not np.isin(bad, samples["step"][samples["supervised"] == 0]).any()


def origin_evidence(origin: NanOrigin) -> dict[str, Any]:
    known = {name: value for name, value in origin.measurements().items() if value is not None}
    return {"pass": known.pop("stage"), **known}


def rows_behind(run: RunView, origin: NanOrigin) -> list[int]:
    samples = [sample for sample in run.batches.samples(origin.step) if sample.rank == origin.rank]
    samples = [sample for sample in samples if origin.micro_batch in (None, sample.micro_batch)]
    spoiled = [sample for sample in samples if sample.loss is not None and not math.isfinite(sample.loss)]
    return rows_of(spoiled or samples)


def what_the_log_showed(run: RunView, step: int) -> tuple[str | None, float | None]:
    """A sentence, where a step's loss was NaN and the log says otherwise, and the figure that it showed."""
    loss, logged = run.curve("loss").at(step), run.logged.get("loss")
    if loss is None or math.isfinite(loss) or logged is None:
        return None, None
    index = int(np.searchsorted(logged.steps, step))
    if index == len(logged) or not math.isfinite(shown := float(logged.values[index])):
        return None, None
    figure = "0.0" if shown == 0 else f"an ordinary {shown:.3g}"
    return f"The log showed this NaN as {figure}, because of Trainer's logging_nan_inf_filter.", shown
