"""A tracker's folder, or a Trainer's: its newest state, carried on by what its other logs hold beyond that."""

import math
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from trainwreck.errors import NoLog
from trainwreck.run.logs.assemble import assemble
from trainwreck.run.logs.formats import read_file
from trainwreck.run.logs.json_logs import parse, settings_in
from trainwreck.run.logs.mlflow import DATABASE, read_metrics_folder
from trainwreck.run.logs.options import LogOptions
from trainwreck.run.logs.source import as_text, naming, read_bytes
from trainwreck.run.logs.wandb import read_wandb
from trainwreck.run.model import LabelledRun, Run, Series, with_remarks

STATE = "trainer_state.json"
EVENT_FILES = ("*tfevents*", "*/*tfevents*", "*/*/*tfevents*")
WANDB_TEXTS = ("wandb-history.jsonl", "files/wandb-history.jsonl", "files/output.log")
ROUNDING = 1e-3  # by which two logs of one run may differ


def read_folder(folder: Path, options: LogOptions) -> list[LabelledRun]:
    runs = _event_runs(folder, options)
    if not runs and (folder / "trainer_log.jsonl").is_file():
        runs = read_file(folder / "trainer_log.jsonl", options)
    if state := _newest_state(folder, options):
        runs = _with_state(runs, state)
    runs = runs or _tracker_runs(folder, options)
    if not runs:
        raise NoLog(
            f"{folder} is neither a recording nor a Trainer output folder: it has no {STATE}, no checkpoint "
            "with one, and no event file with a loss. To judge another log in it, name that file."
        )
    model = _model_settings(folder / "config.json")
    return [replace(run, run=Run(run.run.curves, settings={**model, **run.run.settings})) for run in runs]


def _with_state(others: list[LabelledRun], state: LabelledRun) -> list[LabelledRun]:
    for same in reversed(others):
        if _is_same_run(state.run, same.run):
            joined = replace(state, run=_carried_on(state.run, same.run))
            return [joined if other is same else other for other in others]
    return [state, *others] if state.run.curves or not others else others


def _newest_state(folder: Path, options: LogOptions) -> LabelledRun | None:
    checkpoints = sorted(folder.glob(f"checkpoint-*/{STATE}"), key=lambda path: _number_in(path.parent.name))
    # A crash while saving leaves the newest checkpoint's state empty.
    written = [path for path in checkpoints if path.is_file() and path.stat().st_size]
    states = []
    for path in filter(Path.is_file, (folder / STATE, *written[-1:])):
        state = read_file(path, options)[-1]
        states.append(replace(state, label=with_remarks(str(path.relative_to(folder)), state.remarks)))
    return max(states, key=lambda state: state.run.last_step, default=None)


def _event_runs(folder: Path, options: LogOptions) -> list[LabelledRun]:
    paths = [path for pattern in EVENT_FILES for path in folder.glob(pattern) if path.is_file()]
    if not paths:
        return []
    from trainwreck.run.logs.events import read_events

    # The first number in an event file's name is the time at which it was opened.
    paths.sort(key=lambda path: (_number_in(path.name), path))
    with naming(f"an event file in {folder}"):
        return assemble(read_events(map(read_bytes, paths)), "event files", options)


def _tracker_runs(folder: Path, options: LogOptions) -> list[LabelledRun]:
    """Of MLflow or W&B. Empty where the folder is neither's."""
    if (folder / DATABASE).is_file():
        return read_file(folder / DATABASE, options)
    metrics = folder if folder.name == "metrics" else folder / "metrics"
    if metrics.is_dir():
        with naming(metrics):
            return read_metrics_folder(metrics, options)
    texts = [folder / name for name in WANDB_TEXTS if (folder / name).is_file()]
    if (log := max(folder.glob("*.wandb"), default=None)) and (find_spec("wandb") or not texts):
        with naming(log):
            return assemble(read_wandb(log), log.name, options)
    return read_file(texts[0], options) if texts else []


def _number_in(name: str) -> int:
    digits = re.search(r"\d+", name)
    return int(digits[0]) if digits else 0


def _is_same_run(state: Run, other: Run) -> bool:
    ours, theirs = state.curve("loss"), other.curve("loss")
    _, here, there = np.intersect1d(ours.steps, theirs.steps, assume_unique=True, return_indices=True)
    if not len(here):
        return False
    last = ours.values[here[-1]], theirs.values[there[-1]]
    return bool(np.isnan(last).all()) or math.isclose(*last, rel_tol=ROUNDING, abs_tol=ROUNDING / 10)


def _carried_on(state: Run, other: Run) -> Run:
    curves = {}
    for name in {**state.curves, **other.curves}:
        ours, theirs = state.curve(name), other.curve(name)
        later = theirs.steps > (ours.steps[-1] if len(ours) else -1)
        steps, values = np.r_[ours.steps, theirs.steps[later]], np.r_[ours.values, theirs.values[later]]
        curves[name] = Series(steps, values)
    return Run(curves, settings={**other.settings, **state.settings})


def _model_settings(config: Path) -> dict[str, float]:
    if not config.is_file():
        return {}
    with naming(config):
        return settings_in(parse(as_text(read_bytes(config)).read()))
