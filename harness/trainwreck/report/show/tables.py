"""`trainwreck.load`."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from trainwreck.analysis.jobs import earlier_sentence
from trainwreck.analysis.tables.database import Database
from trainwreck.analysis.tables.schema import TABLES
from trainwreck.report.api import Opened, open_runs
from trainwreck.report.show.summary import summarise, summary_text
from trainwreck.run.logs import LogOptions

Rows = list[dict[str, Any]]


class Tables:
    """Each table is an attribute and an item, as in `tables.steps` and `tables["steps"]`: a list of dicts."""

    names = tuple(TABLES)

    def __init__(self, opened: Opened) -> None:
        self.database, self.earlier_runs = Database(opened.shown, opened.diagnose), opened.earlier

    def sql(self, query: str, values: Sequence[Any] = ()) -> Rows:
        """The rows of a SELECT, whose `?` stand for `values`. Raises InputError for a faulty query."""
        rows = self.database.query(query, values).dicts()
        return [
            {name: float(cell) if _is_nan(name, cell) else cell for name, cell in row.items()} for row in rows
        ]

    def __getitem__(self, name: str) -> Rows:
        if name not in TABLES:
            raise KeyError(f"there is no table {name!r}. The tables are {', '.join(TABLES)}.")
        return self.sql(f"SELECT * FROM {name}")

    def __getattr__(self, name: str) -> Rows:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *TABLES]

    def __repr__(self) -> str:
        """The summary, since a console shows the repr of a value."""
        summary = summarise(self.database.runs, self.database.diagnosis())
        return "\n".join(filter(None, [summary_text(summary), earlier_sentence(self.earlier_runs)]))


def load(
    path: str | PathLike[str],
    *,
    run: int | None = None,
    all_jobs: bool = False,
    options: LogOptions | None = None,
    text: bool | None = None,
) -> Tables:
    """The tables of a recording, a log or a saved model. The arguments are those of `trainwreck.diagnose`."""
    return Tables(open_runs(path, run, all_jobs, options, text))


def _is_nan(column: str, cell: Any) -> bool:
    return cell == "NaN" and column not in ("text", "target", "name", "message", "source")
