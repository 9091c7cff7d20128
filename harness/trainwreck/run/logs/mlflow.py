"""MLflow's two stores: a SQLite database, which is its default since 3.7, and a folder for each run."""

import math
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from trainwreck.errors import InputError
from trainwreck.run.logs.assemble import assemble
from trainwreck.run.logs.json_logs import settings_in
from trainwreck.run.logs.names import is_evidence, name_of
from trainwreck.run.logs.numbers import number
from trainwreck.run.logs.options import LogOptions
from trainwreck.run.logs.sheet import Sheet
from trainwreck.run.logs.source import MAX_RUNS, as_text, read_bytes
from trainwreck.run.model import LabelledRun

DATABASE = "mlflow.db"
SQLITE_MARK = b"SQLite format 3\0"
_TABLES = {"runs", "metrics", "params"}

Point = tuple[str, float, Any]  # a metric's name, a step and a value


def is_database(path: Path) -> bool:
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            return file.read(len(SQLITE_MARK)) == SQLITE_MARK
    except OSError:
        return False


def read_database(path: Path, options: LogOptions) -> list[LabelledRun]:
    """Every run that has a loss and is not deleted, oldest first."""
    try:
        with closing(_open(path.resolve())) as database:
            tables = database.execute("select name from sqlite_master where type = 'table'")
            if not _TABLES.issubset(name for (name,) in tables):
                raise InputError("is a SQLite database, but not MLflow's.")
            runs = database.execute(
                "select run_uuid, name from runs where lifecycle_stage is not 'deleted' "
                "order by start_time desc limit ?",
                [MAX_RUNS + 1],
            ).fetchall()
            if len(runs) > MAX_RUNS:
                raise InputError(f"has more runs than the limit of {MAX_RUNS:,}.")
            found = [one for key, name in reversed(runs) for one in _run_in(database, key, name, options)]
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise InputError(f"cannot be read as MLflow's database: {error}.") from error
    if not found:
        raise InputError("holds no MLflow run with a loss. Name the metric with --loss.")
    return found


def _open(path: Path) -> sqlite3.Connection:
    """Even a reader makes two files beside a database in WAL mode, unless it is told that nobody is writing."""
    with path.open("rb") as file:
        is_at_rest = file.read(19)[18:] == b"\2" and not Path(f"{path}-wal").exists()
    return sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable={is_at_rest:d}", uri=True)


def _run_in(
    database: sqlite3.Connection, key: str, name: str | None, options: LogOptions
) -> list[LabelledRun]:
    # All at once: a run that is still logging cannot write while a query is open.
    rows = database.execute(
        "select key, step, value, is_nan from metrics where run_uuid = ? and typeof(step) = 'integer' "
        "order by timestamp, rowid",
        [key],
    ).fetchall()
    points = (
        (str(metric), step, math.nan if is_nan else _with_infinity(value))
        for metric, step, value, is_nan in rows
        if _is_wanted(str(metric), options)
    )
    parameters = dict(database.execute("select key, value from params where run_uuid = ?", [key]))
    sheet = _sheet(points, settings_in(parameters))
    return assemble(sheet, f"{name or 'run'} {key!s:.8}", options)


def _with_infinity(value: Any) -> Any:
    """MLflow stores it as the largest float."""
    return value * math.inf if value in (sys.float_info.max, -sys.float_info.max) else value


def read_metrics_folder(metrics: Path, options: LogOptions) -> list[LabelledRun]:
    return assemble(_sheet(_points_in(metrics, options), {}), "MLflow metrics", options)


def _points_in(metrics: Path, options: LogOptions) -> Iterator[Point]:
    """A file for each metric, with a time, a value and a step on each line."""
    for path in sorted(metrics.rglob("*")):
        name = path.relative_to(metrics).as_posix()
        if path.is_file() and _is_wanted(name, options):
            for cells in map(str.split, as_text(read_bytes(path))):
                if len(cells) >= 3 and (step := number(cells[2])) is not None:
                    yield name, step, cells[1]


def _is_wanted(name: str, options: LogOptions) -> bool:
    return is_evidence(name) or name_of(name) == "epoch" or name == options.loss


def _sheet(points: Iterable[Point], settings: dict[str, Any]) -> Sheet:
    """`points` are in the order of time. `log_metric` without a step gives each of them the step 0."""
    by_name = defaultdict(list)
    for name, step, value in points:
        by_name[name].append((step, value))
    sheet = Sheet(settings=settings, nans_are_measured=True)
    for name, series in by_name.items():
        if len(series) > 1 and not any(step for step, _ in series):
            series[:] = enumerate((value for _, value in series), 1)
            sheet.remarks.append(f"{name} was logged without steps, so its steps count its records")
    records = [{"step": step, name: value} for name, series in by_name.items() for step, value in series]
    sheet.add_records(sorted(records, key=lambda record: record["step"]))
    return sheet
