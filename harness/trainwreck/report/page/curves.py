"""A run's curves for the page, thinned so that every spike, dip and NaN still shows."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from trainwreck.analysis.strict_json import strict
from trainwreck.run.model import EMPTY, Floats, Ints, LayerGradients, Run, Series

POINTS_PER_BUCKET = 3
LOGGED_TOLERANCE = 0.02
MOST_COLUMNS = 400
MOST_LAYERS = 256

Charts = Mapping[str, Mapping[str, Series]]  # the lines by their names, under each chart's title


def run_charts(run: Run) -> Charts:
    logged = run.logged["loss"] if logged_loss_differs(run) else EMPTY
    return {
        "Loss": {"loss": run.curve("loss"), "eval loss": run.curve("eval_loss"), "logged loss": logged},
        "Gradient norm": {"gradient norm": run.curve("grad_norm")},
        "Learning rate": {"learning rate": run.curve("learning_rate")},
    }


def chart_data(charts: Charts, points: int, keep: Collection[int]) -> list[dict[str, Any]]:
    """`points` is the allowance of all the charts. The steps in `keep` survive the thinning."""
    drawn = {title: {name: line for name, line in lines.items() if line} for title, lines in charts.items()}
    each = points // max(1, sum(map(len, drawn.values())))
    return [
        {"title": title, "lines": [_line(name, series, each, keep) for name, series in lines.items()]}
        for title, lines in drawn.items()
        if lines
    ]


def logged_loss_differs(run: Run) -> bool:
    """Whether the trainer logged something other than the mean of the losses since its last entry."""
    measured, logged = run.curve("loss"), run.logged.get("loss")
    if not logged:
        return False
    ends = np.searchsorted(measured.steps, logged.steps, side="right")
    counts = np.diff(ends, prepend=0)
    with np.errstate(all="ignore"):
        means = np.diff(np.append(0, measured.values).cumsum()[ends], prepend=0) / counts
    return not np.allclose(logged.values, means, rtol=LOGGED_TOLERANCE, atol=1e-4, equal_nan=True)


def thin(series: Series, points: int, keep: Collection[int] = ()) -> Series:
    """The lowest, the highest and the first non-finite point of each of a number of equal buckets."""
    if len(series) <= points:
        return series
    size = -(-len(series) // max(1, points // POINTS_PER_BUCKET))
    values = np.pad(series.values, (0, -len(series) % size), mode="edge").reshape(-1, size)
    finite = np.isfinite(values)
    starts = np.arange(len(values)) * size
    chosen = [
        starts + np.where(finite, values, np.inf).argmin(axis=1),
        starts + np.where(finite, values, -np.inf).argmax(axis=1),
        (starts + finite.argmin(axis=1))[~finite.all(axis=1)],
        np.flatnonzero(np.isin(series.steps, list(keep))),
        np.array([0, len(series) - 1]),
    ]
    indices = np.unique(np.concatenate(chosen))
    return Series(series.steps[indices], series.values[indices])


def layer_data(gradients: LayerGradients | None, cells: int) -> dict[str, Any] | None:
    """A grid of at most `cells`, each the largest norm that it covers. A NaN outranks every number."""
    if gradients is None or not gradients.norms.size:
        return None
    rows = _starts(len(gradients.layers), min(MOST_LAYERS, max(1, int(cells**0.5))))
    columns = _starts(len(gradients.steps), min(MOST_COLUMNS, max(1, cells // len(rows))))
    with np.errstate(invalid="ignore"):
        norms = np.maximum.reduceat(np.maximum.reduceat(gradients.norms, columns, axis=0), rows, axis=1)
    ends = [*rows[1:], len(gradients.layers)]
    return {
        "layers": [
            gradients.layers[start] + (f" and the next {end - start - 1}" if end - start > 1 else "")
            for start, end in zip(rows, ends, strict=True)
        ],
        "first": int(gradients.steps[0]),
        "steps": gradients.steps[np.append(columns[1:], 0) - 1].tolist(),  # each column's last
        "norms": [_rounded(layer, digits=3) for layer in norms.T],
    }


def _line(name: str, series: Series, points: int, keep: Collection[int]) -> dict[str, Any]:
    thinned = thin(series, points, keep)
    values = _rounded(thinned.values, digits=4)
    return {"name": name, "steps": thinned.steps.tolist(), "values": values, "measured": len(series)}


def _starts(length: int, most: int) -> Ints:
    return np.arange(0, length, -(-length // most))


def _rounded(values: Floats, digits: int) -> list[float | str]:
    return strict([float(f"{value:.{digits}g}") for value in values.tolist()])
