"""JSON that every parser reads."""

import math
from collections.abc import Mapping, Set
from dataclasses import is_dataclass
from typing import Any

import numpy as np


def strict(value: Any) -> Any:
    """`value` in JSON's own types.

    A non-finite number becomes the string `NaN`, `Infinity` or `-Infinity`: null would hide the very thing
    that was found, and both Python's `float` and JavaScript's `Number` read these back.
    """
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): strict(item) for key, item in value.items()}
    if isinstance(value, Set):
        return [strict(item) for item in sorted(value)]
    if isinstance(value, list | tuple | range):
        return [strict(item) for item in value]
    return strict(vars(value)) if is_dataclass(value) else str(value)
