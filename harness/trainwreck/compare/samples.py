"""One step's samples from both runs, over all ranks and micro-batches, and matched one to one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainwreck.analysis.step_samples import figures_at
from trainwreck.compare.side import Side
from trainwreck.run import format
from trainwreck.run.records.batch import Batch
from trainwreck.run.samples import DamagedBatch, Sample


@dataclass(frozen=True)
class Seen:
    """One sample. None stands for what its recording does not tell."""

    row: int | None
    length: int
    supervised: int | None
    loss: float | None
    tokens: int | None = None  # a hash
    targets: int | None = None  # a hash
    inputs: Sequence[float] | None = None
    outputs: Sequence[float] | None = None
    further_targets: int | None = None  # a hash

    @property
    def content(self) -> tuple[int, ...]:
        return (
            self.length,
            self.supervised or 0,
            self.tokens or 0,
            self.targets or 0,
            self.further_targets or 0,
        )


Both = tuple[list[Seen], list[Seen]]
_OPTIONAL = ("supervised", "loss", "tokens", "targets", "inputs", "outputs", "further_targets")


def samples_at(old: Side, new: Side, step: int, thorough: bool) -> Both:
    """From the fullest source that both runs have. Empty where one of them does not tell."""
    both = [_printed(side, step) for side in (old, new)]
    if thorough and not all(both):
        kept = [list(map(_seen, kept_samples(side, step))) for side in (old, new)]
        both = kept if all(kept) else both
    before, after = both[0] or _summed_up(old, step), both[1] or _summed_up(new, step)
    return _in_order(before, after) if before and after else ([], [])


def kept_samples(side: Side, step: int) -> Sequence[Sample]:
    """Every rank's, or none."""
    if any(one.shape[0] > format.MAX_SEQUENCES for one in side.run.events_of(Batch) if one.phase == "train"):
        return ()
    try:
        samples = side.run.batches.samples(step - side.shift)
    except DamagedBatch:
        return ()
    return samples if len({sample.rank for sample in samples}) == len(side.run.ranks) else ()


def _summed_up(side: Side, step: int) -> list[Seen]:
    """As far as each rank's `step` event holds them."""
    summaries = [figures_at(rank, step - side.shift) for rank in side.run.ranks]
    if not all(0 < len(summary) < format.STEP_SAMPLES for summary in summaries):
        return []  # a full one may be only a part of the batch
    return [sample for summary in summaries for sample in _from_figures(summary)]


def _printed(side: Side, step: int) -> list[Seen]:
    """Every rank's, or none."""
    events, found = side.sample_prints.get(step, []), []
    try:
        for event in events if len(events) == len(side.run.ranks) else ():
            figures = format.unpack(event.samples, format.SAMPLE)
            prints = event.tokens, event.targets, event.inputs, event.outputs, event.further_targets
            found += _from_figures(figures, *prints)
    except ValueError:  # edited, with its checksum renewed
        return []
    return found


def _from_figures(figures: NDArray[np.void], *prints: list[Any] | None) -> list[Seen]:
    entries = figures[["row", "length", "supervised", "loss", "flags"]].tolist()
    columns = zip(entries, *(column or [None] * len(entries) for column in prints), strict=True)
    return [
        Seen(_known(row), length, _known(supervised), loss if flags & format.MEASURED else None, *own)
        for (row, length, supervised, loss, flags), *own in columns
    ]


def _known(figure: int) -> int | None:
    return None if figure == format.UNKNOWN else figure


def _seen(sample: Sample) -> Seen:
    ids = tuple(token.id for token in sample.tokens)
    answers = [sample.answers[name] for name in ("label", "target") if name in sample.answers]
    taught = (*(token.supervised for token in sample.tokens), *np.nan_to_num(answers).tolist())
    loss = 0.0 if sample.supervised_tokens == 0 else sample.loss
    tokens, targets = (hash(part) if part else None for part in (ids, taught))
    rest = sample.answers.get("end_label", sample.answers.get("labels"))
    further = None if rest is None else hash(tuple(np.ravel(rest).tolist()))
    return Seen(
        sample.row, sample.length, sample.supervised_tokens, loss, tokens, targets, further_targets=further
    )


def _in_order(old: list[Seen], new: list[Seen]) -> Both:
    """Each list in an order that its content decides, and with only what is known of every sample."""
    unknown: dict[str, Any] = {
        name: None for name in _OPTIONAL if any(getattr(one, name) is None for one in (*old, *new))
    }
    if "supervised" in unknown and any(one.supervised is not None for one in (*old, *new)):
        unknown["targets"] = None
    if "further_targets" in unknown and any(one.further_targets is not None for one in (*old, *new)):
        unknown["loss"] = None  # an earlier release took only a span's start for its loss
    if "tokens" in unknown and "inputs" in unknown and "loss" not in unknown:
        unknown["outputs"] = None  # sorted by their losses, near ties could be matched wrongly

    def place(one: Seen) -> tuple[Any, ...]:
        figures = [*(one.inputs or ()), one.loss or 0.0]
        return one.content, [figure if figure == figure else np.inf for figure in figures], one.row or 0

    before, after = (sorted((replace(one, **unknown) for one in side), key=place) for side in (old, new))
    return before, after
