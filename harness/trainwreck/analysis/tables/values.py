"""How values go into SQLite, which would store a NaN as NULL and so hide it."""

import json
import math
import sqlite3
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainwreck.analysis.strict_json import strict

Row = tuple[Any, ...]
Fields = dict[str, Any]  # a row by the names of its columns, without those that are NULL
NAN = "NaN"  # as text, it sorts above every number


def scalar(value: Any) -> Any:
    """Anything with parts is JSON, which SQLite's own functions take apart."""
    if isinstance(value, float):
        return NAN if math.isnan(value) else value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else str(value)
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return None if value is None else json.dumps(strict(value))


def column(values: NDArray[Any], known: NDArray[np.bool_] | None = None) -> NDArray[np.object_]:
    cells = values.astype(object)
    if values.dtype.kind == "f":
        cells[np.isnan(values)] = NAN
    if known is not None:
        cells[~known] = None
    return cells


def propagate_nan(connection: sqlite3.Connection) -> None:
    """SQLite's own functions take text for 0, so the mean of a run that went NaN would look fine."""
    for name in ("avg", "sum", "total"):
        connection.create_window_function(name, 1, partial(_Sum, name))
    plain = sqlite3.connect(":memory:")  # where the functions are still SQLite's own
    for name in ("round", "abs", "exp", "ln", "log", "sqrt"):
        connection.create_function(name, -1, partial(_unless_nan, plain, name), deterministic=True)


def _unless_nan(plain: sqlite3.Connection, name: str, *values: Any) -> Any:
    if NAN in values:
        return NAN
    return plain.execute(f"SELECT {name}({', '.join('?' * len(values))})", values).fetchone()[0]


class _Sum:
    def __init__(self, name: str) -> None:
        self._name, self._count = name, 0
        self._total: float = 0
        self._non_finite: dict[str | float, int] = {NAN: 0, math.inf: 0, -math.inf: 0}

    def step(self, value: Any, times: int = 1) -> None:
        self._count += times * (value is not None)
        if value in self._non_finite:
            self._non_finite[value] += times
        elif isinstance(value, int | float):
            self._total += times * value

    def inverse(self, value: Any) -> None:
        self.step(value, -1)

    def value(self) -> Any:
        if not self._count:
            return 0.0 if self._name == "total" else None
        total = self._total + sum(float(kind) for kind, count in self._non_finite.items() if count)
        return scalar(total / self._count if self._name == "avg" else total)

    finalize = value
