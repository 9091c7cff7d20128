"""Phrases that the stages share."""

import math
from collections.abc import Sequence

import numpy as np

MOST_NAMED = 3


def listed(names: Sequence[object]) -> str:
    """`a, b, c and 4 more`."""
    shown = [str(name) for name in names[:MOST_NAMED]]
    if len(names) > MOST_NAMED:
        shown.append(f"{len(names) - MOST_NAMED:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def rows_named(rows: Sequence[int]) -> str:
    return f"{'row' if len(rows) == 1 else 'rows'} {listed(rows)}"


def contrasted(old: object, new: object) -> str:
    return f"{new} in the new run and {old} in the old"


def changed(old: float, new: float) -> str:
    """`3.2 in the new run and 3.1 in the old`, with the digits that it takes to tell them apart."""
    digits = next((count for count in range(4, 9) if f"{old:.{count}g}" != f"{new:.{count}g}"), 4)
    return contrasted(f"{old:.{digits}g}", f"{new:.{digits}g}").replace("nan", "NaN")


def ratio(old: float, new: float) -> float | None:
    return new / old if old and new and math.isfinite(new / old) and math.isfinite(old) else None


def times(factor: float) -> str:
    """`4.0 times as large`."""
    digits = 3 if abs(factor - 1) > 0.02 else 6
    return f"{float(f'{factor:.{digits}g}')} times as large"


def share(part: float) -> str:
    return f"{np.format_float_positional(100 * part, 2 if part < 0.995 else 3, fractional=False, trim='-')}%"
