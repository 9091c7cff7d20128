"""SQLite computes with the text `NaN` as with 0, so the mean of a run that went NaN would look fine."""

import math
import sqlite3
from functools import partial
from typing import Any

import sqlglot
from sqlglot import exp

from trainwreck.analysis.tables.values import NAN, scalar

_BOUND = ":bound_value_"
_FUNCTIONS = (
    "round",
    "abs",
    "exp",
    "ln",
    "log",
    "log2",
    "log10",
    "sqrt",
    "pow",
    "power",
    "floor",
    "ceil",
    "sign",
)
_OPERATORS: dict[type, str] = {
    exp.Add: "? + ?",
    exp.Sub: "? - ?",
    exp.Mul: "? * ?",
    exp.Div: "? / ?",
    exp.Mod: "? % ?",
    exp.Neg: "-?",
}
_CASTS = {
    "CAST(? AS INTEGER)": exp.DataType.INTEGER_TYPES,
    "CAST(? AS REAL)": exp.DataType.FLOAT_TYPES,
    "CAST(? AS NUMERIC)": exp.DataType.NUMERIC_TYPES,
}


def propagate_nan(connection: sqlite3.Connection) -> None:
    for name in ("avg", "sum", "total"):
        connection.create_window_function(name, 1, partial(_Sum, name))
    plain = sqlite3.connect(":memory:")  # where the functions are still SQLite's own

    def unless_nan(formula: str, *values: Any) -> Any:
        if NAN in values:
            return NAN
        return plain.execute(f"SELECT {formula}", values).fetchone()[0]

    def call(name: str, *values: Any) -> Any:
        return unless_nan(f"{name}({', '.join('?' * len(values))})", *values)

    for formula in (*_OPERATORS.values(), *_CASTS):
        connection.create_function(formula, -1, partial(unless_nan, formula), deterministic=True)
    for name in _FUNCTIONS:
        connection.create_function(name, -1, partial(call, name), deterministic=True)


def with_operators_as_calls(sql: str) -> str:
    """SQLite lets a function be replaced, but no operator. Each becomes the function that is named after it."""
    try:
        query = sqlglot.parse_one(_with_numbered_values(sql), dialect="sqlite")
    except sqlglot.errors.SqlglotError:
        raise ValueError("a table holds NaN, and this syntax is not supported there") from None
    found = [(one, formula) for one in query.walk() if (formula := _formula(one)) and one.find(exp.Column)]
    for one, formula in reversed(found):  # the innermost first
        operands = [one.this, one.expression] if isinstance(one, exp.Binary) else [one.this]
        one.replace(exp.Anonymous(this=exp.to_identifier(formula, quoted=True), expressions=operands))
    return query.sql("sqlite", normalize_functions=False).replace(_BOUND, "?") if found else sql


def _with_numbered_values(sql: str) -> str:
    """The query may be written out in another order, as `LIMIT ?, ?` is."""
    marks = [
        one for one in sqlglot.tokenize(sql, "sqlite") if one.token_type == sqlglot.TokenType.PLACEHOLDER
    ]
    for number, mark in reversed(list(enumerate(marks, 1))):
        rest = sql[mark.end + 1 :]
        sql = f"{sql[: mark.start]}{_BOUND}{'' if rest[:1].isdigit() else f'{number} '}{rest}"
    return sql


def _formula(node: exp.Expr) -> str | None:
    if isinstance(node, exp.Cast):
        return next((formula for formula, types in _CASTS.items() if node.is_type(*types)), None)
    return _OPERATORS.get(type(node))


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
