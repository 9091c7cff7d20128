"""How values go into SQLite, which would store a NaN as NULL and so hide it."""

import json
import math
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
