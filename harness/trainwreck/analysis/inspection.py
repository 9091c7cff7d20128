"""Picks a step of a recording and gathers what the model was fed there."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainwreck.analysis.diagnosis import NO_TRAINING, numbered, read_runs
from trainwreck.analysis.jobs import choose_runs
from trainwreck.analysis.settings import settings_of
from trainwreck.analysis.sources.attribution import Source, find_sources
from trainwreck.analysis.sources.rows import has_a_reader
from trainwreck.analysis.step_samples import costly_threshold, is_costly, usual_loss, with_bare_samples
from trainwreck.analysis.strict_json import strict
from trainwreck.analysis.suspect_steps import suspect_steps
from trainwreck.detectors.judge import in_reading_order, judge
from trainwreck.errors import InputError
from trainwreck.run.model import Run
from trainwreck.run.recording import is_recording
from trainwreck.run.samples import DamagedBatch, Sample

NEIGHBOURS = 3
_OF_BATCHES = ("batches", "recording", "steps")  # the parts of the recorder without which none is kept
SEARCHED_UNASKED = 2**25  # bytes


@dataclass(frozen=True, kw_only=True)
class Inspection:
    run: int = 0
    runs: int = 1
    step: int
    chosen_by: str | None = None  # the detector whose finding points at the step
    loss: float | None
    usual_loss: float | None
    costly_above: float
    kept: bool  # whether any rank kept its batch, and not only its rows and figures
    missing_ranks: list[int]  # those that did not
    nearest_kept: list[int]  # other steps to look at, where this one was not kept
    samples: Sequence[Sample]
    sources: list[list[Source]] | None = None  # for each sample, where a data file was searched
    data_file: str | None = None  # that one
    damaged: bool = False  # the batch may have been kept, and cannot be read
    earlier_runs: int = 0  # of earlier jobs, which were not searched

    def to_dict(self) -> dict[str, Any]:
        document = strict(self)
        sources = document.pop("sources") or [None] * len(self.samples)
        for sample, written, found in zip(self.samples, document["samples"], sources, strict=True):
            written["sources"] = found
            for token, entry in zip(sample.tokens, written["tokens"], strict=True):
                entry["costly"] = is_costly(token, self.costly_above)
        return document


def inspect_recording(
    folder: Path, *, step: int | None, run: int | None, all_jobs: bool, data: Path | None
) -> Inspection:
    if not folder.exists():
        raise InputError(f"{folder} does not exist. Make a recording with: trainwreck watch train.py")
    if not is_recording(folder):
        raise InputError(f"{folder} is not a recording, and only a recording holds batches. See `watch`.")
    runs = read_runs(folder)
    chosen, earlier = choose_runs(runs, run, all_jobs)
    inspection = inspect_runs([one.run for one in runs], step=step, among=numbered(chosen), data=data)
    return replace(inspection, earlier_runs=earlier)


def inspect_runs(
    runs: Sequence[Run],
    *,
    step: int | None = None,
    among: Collection[int] | None = None,
    data: Path | None = None,
) -> Inspection:
    index, step, detector = _choose(_eligible(runs, among, step), step)
    inspection = replace(inspect_step(runs[index], step), run=index, runs=len(runs), chosen_by=detector)
    has_text = any(sample.text for sample in inspection.samples)
    if data is not None:
        if not has_text:
            raise InputError("--data searches by text, and the recording holds none for this step.")
        return _with_sources(inspection, data)
    for file in _own_data_files(runs[index]) if has_text else ():
        with suppress(InputError):  # nobody asked for this one
            if any((found := _with_sources(inspection, file)).sources or ()):
                return found
    return inspection


def _with_sources(inspection: Inspection, file: Path) -> Inspection:
    sources = find_sources(inspection.samples, file, inspection.costly_above)
    return replace(inspection, sources=sources, data_file=str(file))


def _own_data_files(run: Run) -> list[Path]:
    """Those that the script read, where they are here, have kept their size, and are quick to search."""
    settings = settings_of(run)
    files = [Path(name) for name in str(settings.get("data.files")).split(", ")]
    with suppress(OSError, ValueError):
        size = sum(file.stat().st_size for file in files)
        if size == settings.get("data.bytes") and size <= SEARCHED_UNASKED and all(map(Path.is_file, files)):
            return [file for file in files if has_a_reader(file)]
    return []


def inspect_step(run: Run, step: int) -> Inspection:
    try:
        kept, damaged = run.batches.samples(step), False
    except DamagedBatch:
        kept, damaged = (), True
    samples = with_bare_samples(run, step, kept)
    world = {rank.rank for rank in run.ranks} | set(range(run.settings.get("world_size") or 0))
    return Inspection(
        step=step,
        loss=run.curve("loss").at(step),
        usual_loss=usual_loss(run, step),
        costly_above=costly_threshold(run, step, samples),
        kept=bool(kept),
        missing_ranks=sorted(world - {sample.rank for sample in kept}),
        nearest_kept=[] if kept else _nearest_kept(run, step),
        samples=samples,
        damaged=damaged,
    )


def _eligible(runs: Sequence[Run], among: Collection[int] | None, step: int | None) -> dict[int, Run]:
    """The runs that can show `step`, or any step."""
    if not runs:
        raise InputError(NO_TRAINING)
    asked = {index: run for index, run in enumerate(runs) if among is None or index in among}
    if step is None:
        able = {index: run for index, run in asked.items() if len(run.batches.steps())}
    else:
        able = {index: run for index, run in asked.items() if step in run.batches.steps()}
        able = able or {index: run for index, run in asked.items() if with_bare_samples(run, step, ())}
    if not able:
        raise InputError(" ".join(_nothing_kept(index, run, step) for index, run in asked.items()))
    return able


def _nothing_kept(index: int, run: Run, step: int | None) -> str:
    if step is None or not len(run.batches.steps()):
        gaps = "; ".join(f"{part}: {why}" for part, why in run.blind_spots.items() if part in _OF_BATCHES)
        is_unread = run.last_step and not any(len(rank.samples) for rank in run.ranks)
        gaps = gaps or ("the model was not called with one batch of tensors" if is_unread else "")
        return f"run {index} kept no batch" + (f" ({repr(gaps)[1:-1]})." if gaps else ".")
    nearest = f"Nearest kept steps: {', '.join(map(str, _nearest_kept(run, step)))}."
    if step > run.last_step:
        return f"run {index} has no step {step}: it ends at step {run.last_step}. {nearest}"
    return f"the batch of step {step} of run {index} was not kept. {nearest}"


def _nearest_kept(run: Run, step: int) -> list[int]:
    kept = run.batches.steps()
    at = bisect_left(kept, step)
    return list(kept[max(0, at - NEIGHBOURS) : at + NEIGHBOURS])


def _choose(runs: dict[int, Run], step: int | None) -> tuple[int, int, str | None]:
    """The run, the step, and the detector that points at it."""
    if step is not None and len(runs) == 1:
        return next(iter(runs)), step, None
    findings = in_reading_order(f for index, run in runs.items() for f in judge(run, index).findings)
    for finding in findings:
        if finding.step is None or "rows" not in finding.evidence or step not in (None, finding.step):
            continue
        if finding.step in runs[finding.run].batches.steps():
            return finding.run, finding.step, finding.detector
    steps = {index: step or suspect_steps(run, 1)[0] for index, run in runs.items()}

    def excess(index: int) -> float:
        """How high the run's step stands above the steps before it."""
        loss, usual = runs[index].curve("loss").at(steps[index]), usual_loss(runs[index], steps[index])
        return float(np.nan_to_num(loss / usual, nan=np.inf)) if loss is not None and usual else 1.0

    index = next((finding.run for finding in findings if finding.is_alarm), max(runs, key=excess))
    return index, steps[index], None
