"""Turns a sheet's columns into Runs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trainwreck.run.literals import public_name
from trainwreck.run.logs.figures import named
from trainwreck.run.logs.names import JUDGED, is_evidence
from trainwreck.run.logs.options import LogOptions
from trainwreck.run.logs.sheet import Column, Sheet
from trainwreck.run.logs.steps import find_steps, split_runs
from trainwreck.run.model import Ints, LabelledRun, Run, Series, with_remarks

NOT_CURVES = frozenset({"step", "total_steps", "rank"})
_NO_TEXT = re.compile(r"#[A-Z/0]{3,5}[!?]|[\d\W]{1,6}")  # a spreadsheet's error, or a mangled figure
UNIT_REMARKS = {"record": "steps count the records: see --logging-steps", "epoch": "steps count the epochs"}


def assemble(sheet: Sheet, source: str, options: LogOptions) -> list[LabelledRun]:
    """`source` labels the runs that the log does not name."""
    runs = []
    for name, raw_columns in sheet.columns_by_run().items():
        remarks = list(sheet.remarks)
        if sheet.unreadable:
            example = f", such as {sheet.unreadable!r}" * bool(_NO_TEXT.fullmatch(sheet.unreadable))
            remarks.append(f"cells that are no number were left out{example}")
        columns = named(raw_columns, sheet, options, remarks)
        found = list(_runs(sheet, columns, options))
        is_lost = _has_a_nan(columns.get("loss")) and not any(_has_a_nan(run.curve("loss")) for run in found)
        if is_lost and sheet.nans_are_measured:
            remarks.append("a NaN or infinite loss was left out, since later lines go back over its step")
        for index, run in enumerate(found, start=1):
            label = (public_name(name) or source) + (f", run {index}" if len(found) > 1 else "")
            said = (*remarks, *_remarks_on(run))
            runs.append(LabelledRun(with_remarks(label, said), run, remarks=said))
    return runs


def _remarks_on(run: Run) -> Iterator[str]:
    if unit := run.settings.get("step_unit"):
        yield UNIT_REMARKS[unit]
    if "loss" not in run.curves and "reward" not in run.curves:
        yield "it has no training loss"


def _has_a_nan(loss: Column | Series | None) -> bool:
    return loss is not None and not np.isfinite(loss.values).all()


def _runs(sheet: Sheet, columns: Mapping[str, Column], options: LogOptions) -> Iterator[Run]:
    leads = [name for name in JUDGED if name in columns] or [name for name in columns if is_evidence(name)]
    if not leads:
        return
    lead_rows = columns[leads[0]].rows
    steps, unit = find_steps(sheet, columns, lead_rows, options)
    settings = sheet.settings | _settings(columns)
    if unit != "step":
        settings["step_unit"] = unit
        settings.pop("max_steps", None)
    for rows in filter(len, split_runs(steps, lead_rows)):
        curves = {}
        for name, column in columns.items():
            kept = _without_a_test_set(column, rows, steps) if name.startswith("eval") else rows
            if name not in NOT_CURVES and (series := _series(column, kept, steps, sheet.nans_are_measured)):
                is_padded = name.startswith("eval") and not sheet.nans_are_measured
                curves[public_name(name)] = _without_padding(series) if is_padded else series
        if curves:
            yield Run(curves, settings=settings)


def _without_a_test_set(column: Column, rows: Ints, steps: Ints) -> Ints:
    """An `evaluate` after training logs the last step again, for other rows or for the best checkpoint."""
    measured = np.intersect1d(column.rows[np.isfinite(column.values)], rows)
    is_last = steps[measured] == steps[rows].max()
    is_usual = np.any(np.diff(steps[measured[~is_last]]) == 0)
    return rows if is_usual or is_last.sum() < 2 else np.setdiff1d(rows, measured[is_last][1:])


def _series(column: Column, rows: Ints, steps: Ints, nan_wins: bool) -> Series:
    """A column within some rows. At a repeated step the last value wins. A NaN may only mark an empty cell."""
    begin, end = np.searchsorted(column.rows, [rows[0], rows[-1] + 1])
    within = column.rows[begin:end]
    kept = rows[np.searchsorted(rows, within)] == within
    at, values = steps[within[kept]], column.values[begin:end][kept]
    if np.all(np.diff(at) > 0):
        return Series(at, values)
    order = np.lexsort((np.isnan(values) == nan_wins, at))
    last = np.r_[np.diff(at[order]) > 0, True]
    return Series(at[order][last], values[order][last])


def _without_padding(series: Series) -> Series:
    """pandas fills the rows between two evaluations with NaN. A model that gives NaN does not recover."""
    measured = np.flatnonzero(~np.isnan(series.values))
    if not len(measured) or np.count_nonzero(np.diff(measured) == 1) > 1:
        return series
    gaps = measured[-1] + 1 - len(measured)
    is_padded = gaps >= max(len(measured) - 1, 1)
    return Series(series.steps[measured], series.values[measured]) if is_padded else series


def _settings(columns: Mapping[str, Column]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if "total_steps" in columns and 1 <= (planned := columns["total_steps"].values[0]) < 2**53:
        settings["max_steps"] = int(planned)
    if "rewards/margins" in columns or "rewards/chosen" in columns:
        settings["objective"] = "dpo"
    elif "reward_std" in columns:
        settings["objective"] = "grpo"
    return settings
