"""Answers a query from a database in memory, which holds only the columns that queries have asked for."""

import functools
import math
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

from trainwreck.analysis.diagnosis import Diagnosis, numbered
from trainwreck.analysis.tables.schema import TABLES, Source
from trainwreck.analysis.tables.values import NAN, Row
from trainwreck.errors import InputError
from trainwreck.run.model import LabelledRun

MAX_SECONDS = 60
MAX_VALUE_BYTES = 2**24
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_INSTRUCTIONS_BETWEEN_LOOKS = 10_000
_ROWS_AN_INSERT = 64
_JOINS_BY_NAME = re.compile(r"\b(using|natural)\b", re.IGNORECASE)  # the authorizer misses such columns


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[Row]
    is_cut: bool  # there were more rows

    def dicts(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


class Database:
    def __init__(self, runs: Sequence[LabelledRun], diagnose: Callable[[], Diagnosis]) -> None:
        self.runs, self.diagnosis = numbered(runs), functools.cache(diagnose)
        self._filled: dict[str, set[str]] = {}  # the columns that each table holds
        self._rewrite: Callable[[str], str] = str
        # Without cached statements, since the authorizer hears of a statement only as it is compiled.
        self._connection = connection = sqlite3.connect(":memory:", cached_statements=0, isolation_level=None)
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        for name, table in TABLES.items():
            connection.execute(f"CREATE TABLE {name} (run, {', '.join(table.columns)})")
        # Their first use declares them, which the authorizer would take for a write.
        connection.execute("SELECT * FROM json_each('[]'), json_tree('[]')").fetchall()

    def query(
        self, sql: str, values: Sequence[Any] = (), limit: int | None = None, most_bytes: float = math.inf
    ) -> Answer:
        """Raises InputError, with the tables' columns, where the query is faulty or would write."""
        read: defaultdict[str, set[str]] = defaultdict(set)
        with self._reading(read):
            self._connection.execute(f"EXPLAIN {sql}", values)
        if _JOINS_BY_NAME.search(sql):
            for name in TABLES.keys() & re.findall(r"\w+", sql.lower()):
                read[name].update(TABLES[name].columns)
        for name in TABLES.keys() & read.keys():
            self._fill(name, read[name] & set(TABLES[name].columns))
        with self._reading(read):
            cursor = self._connection.execute(sql, values)
            columns = _distinct([about[0] for about in cursor.description])  # as the user wrote them
            if (rewritten := self._rewrite(sql)) != sql:
                cursor.execute(rewritten, values)
            rows = []
            for row in islice(cursor, limit):
                rows.append(row)
                most_bytes -= sum(len(value) for value in row if isinstance(value, str | bytes))
                if most_bytes < 0:
                    break
            is_cut = bool(cursor.fetchone())
            cursor.close()
        return Answer(columns, rows, is_cut)

    def _fill(self, name: str, wanted: set[str]) -> None:
        """Most of the time goes to handing values to SQLite, so the other columns stay NULL."""
        if name in self._filled and wanted <= self._filled[name]:
            return
        table, wanted = TABLES[name], wanted | self._filled.get(name, set())
        columns = [one for one in table.columns if one in wanted] or table.columns[:1]
        first, *others = map(table.columns.index, columns)
        pick = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
        listed = ", ".join(columns)
        with self._connection as connection:
            connection.execute("BEGIN")
            connection.execute(f"DELETE FROM {name}")
            for number, run in self.runs.items():
                rows = map(pick, table.rows(Source(number, run, wanted, self.diagnosis)))
                blanks = f"({number}{', ?' * len(columns)})"
                for size, blocks in groupby(_in_blocks(rows), len):
                    values = ", ".join([blanks] * (size // len(columns)))
                    connection.executemany(f"INSERT INTO {name} (run, {listed}) VALUES {values}", blocks)
        self._filled[name] = wanted
        if connection.execute(f"SELECT 1 FROM {name} WHERE ? IN ({listed})", [NAN]).fetchone():
            # Only now, as it is slower.
            from trainwreck.analysis.tables.nan_arithmetic import propagate_nan, with_operators_as_calls

            propagate_nan(connection)
            self._rewrite = with_operators_as_calls

    @contextmanager
    def _reading(self, read: defaultdict[str, set[str]]) -> Iterator[None]:
        refused, deadline = [], time.monotonic() + MAX_SECONDS

        def authorize(action: int, table: str | None, column: str | None, *_: Any) -> int:
            if action == sqlite3.SQLITE_READ:
                read[str(table).lower()].add(str(column))
            if action in _READING:
                return sqlite3.SQLITE_OK
            refused.append(action)
            return sqlite3.SQLITE_DENY

        self._connection.set_authorizer(authorize)
        self._connection.set_progress_handler(
            lambda: time.monotonic() > deadline, _INSTRUCTIONS_BETWEEN_LOOKS
        )
        try:
            yield
        except (sqlite3.Error, UnicodeError, ValueError, MemoryError) as error:
            if time.monotonic() > deadline:
                raise InputError(f"the query was stopped after {MAX_SECONDS} s.") from None
            why = "a query can only read, with SELECT" if refused else f"the query failed: {error}"
            raise InputError(f"{why}. The tables are:\n{schema_text()}") from None
        finally:
            self._connection.set_authorizer(None)
            self._connection.set_progress_handler(None, 0)


def _in_blocks(rows: Iterator[Row]) -> Iterator[list[Any]]:
    """The values of many rows at a time, which SQLite takes three times as fast."""
    return iter(lambda: list(chain.from_iterable(islice(rows, _ROWS_AN_INSERT))), [])


def schema_text() -> str:
    return "\n".join(f"  {name}(run, {', '.join(table.columns)})" for name, table in TABLES.items())


def _distinct(names: list[str]) -> list[str]:
    """A join may give two columns one name, and a JSON object would lose the first."""
    return [
        name + (f":{seen}" if (seen := names[:index].count(name)) else "") for index, name in enumerate(names)
    ]
