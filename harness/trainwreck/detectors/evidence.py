"""Evidence that several cause detectors read from a recording."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from trainwreck.detectors.base import NotApplicable, NotChecked, RunView
from trainwreck.detectors.needs import PLAIN_RUN
from trainwreck.detectors.wording import listed
from trainwreck.run.measurements.generation import Generation
from trainwreck.run.measurements.model import Declarations
from trainwreck.run.measurements.weights import Adapter
from trainwreck.run.model import Rank
from trainwreck.run.records.gradients import NanOrigin, Stage
from trainwreck.run.records.progress import KeptBatch, Log
from trainwreck.run.records.settings import Settings
from trainwreck.run.samples import Sample

NAN_EVIDENCE = (Log, Settings, NanOrigin, KeptBatch)
PLAIN_LOSS = "Compute the loss with torch's cross_entropy or the model's own, and not a fused kernel."
TWO_STEPS = "Let the run take two steps."


def require_ranks(run: RunView) -> None:
    if run.settings.get("world_size", len(run.ranks)) < 2:
        raise NotApplicable("It needs two ranks or more.")
    if len(run.ranks) < 2:
        raise NotChecked("Only one rank is in this folder.", "Copy every node's recording into one folder.")


def adapter_event(run: RunView) -> Adapter:
    return run.first(Adapter, "No peft adapter was seen in training.")


def generate_events(run: RunView) -> list[Generation]:
    return run.require(Generation, "No call of generate was seen.")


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


def batch_behind(run: RunView, origin: NanOrigin) -> list[Sample]:
    samples = [sample for sample in run.batches.samples(origin.step) if sample.rank == origin.rank]
    samples = [sample for sample in samples if origin.micro_batch in (None, sample.micro_batch)]
    return [
        sample for sample in samples if sample.loss is not None and not math.isfinite(sample.loss)
    ] or samples


def rows_of(samples: Sequence[Sample]) -> list[int]:
    return list(dict.fromkeys(sample.row for sample in samples if sample.row is not None))


def batch_line(rows: list[int], step: int) -> str:
    held = f"The batch held {listed('row', rows)}. To see it" if rows else "To see the batch"
    return f"{held}: trainwreck inspect --step {step}"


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


def declarations(run: RunView) -> Declarations:
    if events := run.events_of(Declarations):
        return events[0]
    raise NotChecked("It needs two steps, recorded by this release or a later one.", TWO_STEPS)
