"""Robust statistics for noisy curves. None depends on the unit of its input."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from trainwreck.run.model import Floats, Series

MAD_TO_SIGMA = 1.4826
MEAN_DEVIATION_TO_SIGMA = 1.2533
SIGMAS_TO_90TH = 1.2816  # from a normal distribution's median to its 90th percentile
TAIL_MARGIN = 4.0  # an exponential tail passes `tail_limit` in one run of e**4
MAX_WINDOWS = 5000  # longer curves share each trailing median among neighbours, to stay fast


def median(values: Floats) -> float:
    """The median of finite values. Unlike numpy's, it does not spend 20 ms importing masked arrays."""
    return quantile(values, 0.5)


def quantile(values: Floats, share: float) -> float:
    position = share * (len(values) - 1)
    below, above = math.floor(position), math.ceil(position)
    ordered = np.partition(values, (below, above))
    return float(ordered[below] + (ordered[above] - ordered[below]) * (position - below))


def row_medians(rows: Floats) -> Floats:
    ordered, width = np.sort(rows, axis=1), rows.shape[1]
    return ordered[:, (width - 1) // 2] / 2 + ordered[:, width // 2] / 2


def in_blocks(series: Series, width: int) -> Series:
    """The median of every `width` records, at the block's first step. The last block ends with the run."""
    first = len(series) % width
    return Series(series.steps[first::width], row_medians(series.values[first:].reshape(-1, width)))


def trailing_median(values: Floats, window: int, exact: bool = False) -> Floats:
    """For each record, the median of up to `window` records before it. The first record gets itself."""
    head = [median(values[: max(index, 1)]) for index in range(min(window, len(values)))]
    if len(values) <= window:
        return np.array(head)
    hop = 1 if exact else min(window, 1 + len(values) // MAX_WINDOWS)
    body = row_medians(sliding_window_view(values[:-1], window)[::hop])
    return np.concatenate([head, np.repeat(body, hop)[: len(values) - window]])


def noise(values: Floats) -> float:
    """The standard deviation of a record about the curve's trend. Second differences cancel the trend."""
    bends = np.abs(np.diff(values, 2)) / math.sqrt(6)
    if not len(bends):
        return 0.0
    # A coarsely rounded curve mostly repeats itself, so that its median bend is zero.
    return MAD_TO_SIGMA * median(bends) or MEAN_DEVIATION_TO_SIGMA * float(bends.mean())


def caution(count: int) -> float:
    """How much to widen a limit whose noise was estimated from only `count` records."""
    return 1 + 12 / max(count, 1)


def tail_limit(residuals: Floats, draws: int) -> float:
    """How far the largest of `draws` residuals can stand above zero by chance.

    The tail is taken as exponential, which is heavier than a normal one, and is fitted to the gap between
    the median (or zero, on a falling curve) and the 90th percentile. The limit grows with the draws, so
    length alone raises no alarm.
    """
    gap = max(quantile(residuals, 0.9) - max(median(residuals), 0), SIGMAS_TO_90TH * noise(residuals))
    decay = gap / math.log(0.5 / 0.1)
    return (gap + decay * (math.log(max(0.1 * draws, 1)) + TAIL_MARGIN)) * caution(len(residuals))


def streaks(flags: NDArray[np.bool_]) -> Iterator[slice]:
    """Each unbroken stretch of true flags."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return map(slice, edges[::2], edges[1::2])


def final_streak(flags: NDArray[np.bool_]) -> int:
    """How many flags at the end are true."""
    others = np.flatnonzero(~flags)
    return len(flags) - 1 - int(others[-1]) if len(others) else len(flags)


def fall(values: Floats, head: int) -> tuple[float, float]:
    """How far the last third lies below the first `head` records, and the standard error of that."""
    start, end = _tamed(values[:head]), _tamed(values[-max(len(values) // 3, 1) :])
    spread = max(noise(values), float(end.std()))
    error = spread * math.sqrt(1 / len(start) + 1 / len(end)) * caution(len(values))
    return float(start.mean() - end.mean()), error


def _tamed(values: Floats) -> Floats:
    """With the outliers pulled in, so that a mean is nearly as robust as a median and more exact."""
    middle = median(values)
    reach = 3 * MAD_TO_SIGMA * median(np.abs(values - middle))
    return np.clip(values, middle - reach, middle + reach)
