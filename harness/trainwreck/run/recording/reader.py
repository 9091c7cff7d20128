"""Joins the processes of a recording into runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainwreck.run import format
from trainwreck.run.folder import EVENTS_SUFFIX, event_files, is_being_written, watcher_of
from trainwreck.run.model import RECORD_AGAIN, Alarm, Ending, LabelledRun, LayerGradients, Rank, Run, Series
from trainwreck.run.recording.alarms import read_alarms
from trainwreck.run.recording.batches import StoredBatches, read_state
from trainwreck.run.recording.process import ProcessLog, RankLog
from trainwreck.run.recording.scrubbing import scrubbed_alarm
from trainwreck.run.records.memory import MemoryPeaks
from trainwreck.run.records.pauses import Pause
from trainwreck.run.records.progress import UNTRAINED_JOB, Begin, BlindSpot, End, Layers, RunName

_SHARED_FIGURES = ("learning_rate", "loss_scale", "skipped")
_MEASURED_BY_US = ("loss", "grad_norm", "learning_rate")
_GATHER_THEM = "Copy every node's recording into one folder."
_MAKE_ROOM = "Record to a disk that has room."
IsAlive = Callable[[Path], bool]  # of a file of events


class RecordingReader:
    """`read_labelled` can be called again, and takes in only what is new."""

    def __init__(self, folder: Path, recent_steps: int = 0) -> None:
        self._folder, self._recent_steps = folder, recent_steps
        self._processes: dict[Path, ProcessLog] = {}

    def read_labelled(self) -> list[LabelledRun]:
        """The label is empty where the recorder gave the run no name."""
        paths = event_files(self._folder)
        # Asked first, since a process may write its end and exit while we read.
        alive = set(filter(is_being_written, paths))
        groups = self.grouped(self.catch_up(paths))
        groups = [group for group in groups if group[0].job != UNTRAINED_JOB or group is groups[-1]]
        return [
            replace(self.labelled(group, alive.__contains__), alarms=_alarms(group), job=job)
            for group, job in zip(groups, _jobs(groups), strict=True)
        ]

    def catch_up(self, paths: Iterable[Path]) -> list[RankLog]:
        """Take in what is new in these files. Returns all that has been read, from any file."""
        for path in paths:
            if path not in self._processes:
                self._processes[path] = ProcessLog(path)
            self._processes[path].catch_up()
        return [log for process in self._processes.values() for log in process.runs.values()]

    def grouped(self, logs: list[RankLog]) -> list[list[RankLog]]:
        """The ranks of each run."""
        return [group for group in _group(logs) if any(map(_holds_evidence, group))]

    def labelled(self, logs: list[RankLog], is_alive: IsAlive = is_being_written) -> LabelledRun:
        for log in logs if self._recent_steps else ():
            log.forget_all_but(self._recent_steps)
        # A rank whose first line is damaged cannot be put with the others of its run.
        stray = any(Begin.kind in process.damaged for process in self._processes.values())
        named = next((log.name for log in logs if log.name), RunName(name=""))
        run = _run(logs, stray, is_alive)
        return LabelledRun(named.name, run, script=named.script, has_arguments=named.has_arguments)


def _alarms(logs: list[RankLog]) -> tuple[Alarm, ...]:
    changed = {was: now for log in logs for was, now in log.scrubber.changed.items()}
    return tuple(scrubbed_alarm(alarm, changed) for log in logs for alarm in read_alarms(log))


def _holds_evidence(log: RankLog) -> bool:
    unfollowed = "steps" in log.blind_spots or any(spot.failed for spot in log.blind_spots.values())
    evidence = (event for event in log.events if not isinstance(event, MemoryPeaks | Pause))
    seen = log.last_step > 0 or any(evidence) or log.damaged
    return bool(seen) or unfollowed or log.ending.how in ("exception", "unknown")


def _group(logs: list[RankLog]) -> list[list[RankLog]]:
    """Ranks of one job with the same run number are one run, until a rank comes again: that is a restart."""
    groups: list[list[RankLog]] = []
    open_groups: dict[tuple[str, int, int], list[RankLog]] = {}
    for log in sorted(logs, key=lambda log: log.time):
        key = (log.job, log.world_size, log.number)
        if key not in open_groups or any(other.rank == log.rank for other in open_groups[key]):
            open_groups[key] = []
            groups.append(open_groups[key])
        open_groups[key].append(log)
    return [sorted(group, key=lambda log: log.rank) for group in groups]


def _jobs(groups: list[list[RankLog]]) -> list[int]:
    """Runs are of one job if a chain of shared processes, process groups or `watch` commands joins them."""
    jobs = np.arange(len(groups))  # each run's is known by the first run in it
    first_with: dict[object, int] = {}
    for index, group in enumerate(groups):
        marks = {mark for log in group for mark in (log.stem, log.job, watcher_of(log.stem)) if mark}
        joined = jobs[[first_with.setdefault(mark, index) for mark in marks] + [index]]
        jobs[np.isin(jobs, joined)] = joined.min()
    return np.unique(jobs, return_inverse=True)[1].tolist()


def _run(logs: list[RankLog], stray_ranks: bool, is_alive: IsAlive) -> Run:
    first = logs[0]
    spots = {part: spot for log in logs for part, spot in log.blind_spots.items()}
    damaged = sum((log.damaged for log in logs), Counter[str]())
    if (missing := first.world_size - len(logs)) > 0:
        why = f"{missing} of {first.world_size} ranks are not in this folder"
        spots["ranks"] = BlindSpot(part="ranks", why=why, remedy=_GATHER_THEM)
        if stray_ranks:
            damaged[Begin.kind] += 1
    ranks = tuple(_rank(log, spots, damaged, is_alive) for log in logs)
    if damaged:
        why = f"{damaged.total()} damaged lines were passed over"
        spots.setdefault("recording", BlindSpot(part="recording", why=why, remedy=RECORD_AGAIN))
    logged = {name: column.series() for name, column in first.logged.items()}
    curves = {name: series for name, series in logged.items() if name not in _MEASURED_BY_US}
    curves |= {name: ranks[0].curves[name] for name in _SHARED_FIGURES if name in ranks[0].curves}
    sharded = first.norms_are_shares
    losses, norms = ([rank.curve(name) for rank in ranks] for name in ("loss", "grad_norm"))
    curves |= {"loss": _mean(losses), "grad_norm": _joint_norm(norms, first.world_size if sharded else 1)}
    settings = first.settings | {"world_size": first.world_size}
    settings["first_checksum"] = [log.settings.get("first_checksum") for log in logs]
    return Run(
        curves={name: series for name, series in curves.items() if len(series)},
        logged=logged,
        settings=settings,
        ranks=ranks,
        events=tuple(sorted((event for log in logs for event in log.events), key=lambda event: event.step)),
        layer_gradients=_layer_gradients(logs if sharded else logs[:1]),
        batches=StoredBatches(logs),
        blind_spots={part: spot.why for part, spot in spots.items()},
        failed_parts=frozenset(part for part, spot in spots.items() if spot.failed),
        remedies={part: spot.remedy for part, spot in spots.items() if spot.remedy},
        damaged=damaged,
    )


def _rank(log: RankLog, spots: dict[str, BlindSpot], damaged: Counter[str], is_alive: IsAlive) -> Rank:
    ending = log.ending
    if ending.how in ("exception", "unknown"):
        state = read_state(log)
        if state.damaged:
            damaged[End.kind] += 1
        elif write_error := state.write_error:
            why = f"recording stopped after step {log.last_step}: {write_error}"
            spots["recording"] = BlindSpot(part="recording", why=why, remedy=_MAKE_ROOM)
            ending = Ending("unrecorded")
        elif batch := state.last_batch:
            samples = format.unpack(batch.micro_batches[0].samples, format.SAMPLE)
            summary: dict[str, Any] = {"step": batch.step, "shape": batch.shape, "memory": batch.memory}
            summary["rows"] = [row for row in samples["row"].tolist() if row != format.UNKNOWN]
            summary["micro_batch"] = int(samples["micro_batch"].max(initial=0))
            ending = replace(ending, last_batch=summary)
    if ending.how == "unknown" and is_alive(log.file(EVENTS_SUFFIX)):
        ending = replace(ending, how="running")
    curves = {name: column.series() for name, column in log.measured.items()}
    return Rank(log.rank, curves, log.samples(), ending)


def _mean(curves: Sequence[Series]) -> Series:
    """Over the ranks that reached each step."""
    steps, places = np.unique(np.concatenate([curve.steps for curve in curves]), return_inverse=True)
    sums = np.bincount(places, np.concatenate([curve.values for curve in curves]), len(steps))
    return Series.of(steps, sums / np.bincount(places, minlength=len(steps)))


def _joint_norm(curves: Sequence[Series], shards: int) -> Series:
    """Replicas each know the whole norm, and the squares of shards add up to it."""
    with np.errstate(over="ignore"):
        squares = _mean([Series(curve.steps, curve.values**2) for curve in curves])
    return Series(squares.steps, np.sqrt(squares.values * shards))


def _layer_gradients(logs: Sequence[RankLog]) -> LayerGradients | None:
    events = [event for log in logs for event in log.events if isinstance(event, Layers)]
    if not events:
        return None
    columns = {layer: i for i, layer in enumerate(dict.fromkeys(n for e in events for n in e.norms))}
    steps, rows = np.unique([event.step for event in events], return_inverse=True)
    squares = np.zeros((len(steps), len(columns)))
    for row, event in zip(rows, events, strict=True):
        norms = event.norms
        squares[row, [columns[layer] for layer in norms]] += np.array(list(norms.values()), np.float64) ** 2
    return LayerGradients(tuple(columns), steps, np.sqrt(squares))
