"""Gives each row of a log its step, and tells a resumed run from a new one."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Literal

import numpy as np

from trainwreck.errors import InputError
from trainwreck.run.logs.options import LogOptions
from trainwreck.run.logs.sheet import Bars, Column, Sheet
from trainwreck.run.logs.source import MAX_RUNS
from trainwreck.run.model import Floats, Ints

NO_STEP = -1
LARGEST_STEP = 2**53
MOSTLY = 0.8
MIN_RUN_RECORDS = 3  # a shorter stretch before the steps start again is a false start, or a lagging rank


def find_steps(
    sheet: Sheet, columns: Mapping[str, Column], lead_rows: Ints, options: LogOptions
) -> tuple[Ints, Literal["step", "epoch", "record"]]:
    """Each row's step or NO_STEP, and what they count. The lead, usually the training loss, sets the pace."""
    given, all_epochs = (_spread(columns.get(name), sheet.size) for name in ("step", "epoch"))
    epochs, bars = all_epochs[lead_rows], None if options.logging_steps else sheet.bars
    if np.isfinite(given[lead_rows]).mean() >= MOSTLY:
        return _across_epochs(_carried(_whole(given), lead_rows), lead_rows, epochs), "step"
    if not bars and not options.logging_steps and _one_record_an_epoch(epochs):
        return _carried(_whole(all_epochs), lead_rows), "epoch"
    on_the_bar = _from_bars(bars, lead_rows, epochs) if bars else None
    steps = np.full(sheet.size, NO_STEP)
    steps[lead_rows] = _counted(epochs) * (options.logging_steps or 1) if on_the_bar is None else on_the_bar
    steps = np.maximum(_carried(steps, lead_rows), 0)
    placed = _between_records(steps, lead_rows, all_epochs)
    if not bars or on_the_bar is None:
        return placed, "step" if options.logging_steps else "record"
    if interval := _usual_move(on_the_bar.astype(np.float64)):
        # A record between two of the loss, such as an evaluation, is where the bar stood.
        moved_on = (bars.before > placed) & (bars.before < steps + interval)
        moved_on[lead_rows] = False
        placed = np.where(moved_on, _whole(bars.before), placed)
    return placed, "step"


def split_runs(steps: Ints, lead_rows: Ints) -> list[Ints]:
    """The rows of each run. Steps that start again open a run; steps that go back replace the lost ones."""
    lead_rows = lead_rows[steps[lead_rows] != NO_STEP]
    at_lead = steps[lead_rows]
    moves = np.diff(at_lead)
    backs = np.flatnonzero(moves < 0) + 1
    repeats = bool(np.any(np.diff(np.sort(at_lead)) == 0))
    if not repeats or len(backs) > np.count_nonzero(moves > 0) / 2:  # the rows are only out of order
        backs = backs[:0]
    starts, replaced_from = [0], np.full(len(steps) + 1, LARGEST_STEP)
    for back, stop in zip(backs.tolist(), [*backs[1:].tolist(), len(at_lead)], strict=False):
        first_step = max(at_lead[starts[-1]], moves[back] if stop - back > 1 else 0)
        if at_lead[back] <= first_step and back - starts[-1] >= MIN_RUN_RECORDS and stop - back > 1:
            starts.append(back)
        elif stop - back > 1:
            replaced_from[lead_rows[back]] = at_lead[back]
    if len(starts) > MAX_RUNS:
        raise InputError(f"holds more runs than the limit of {MAX_RUNS:,}.")
    # What a run logs before its first loss, such as an evaluation at step 0, belongs to it.
    edges = [_first_row(steps, lead_rows[start - 1], lead_rows[start]) for start in starts[1:]]
    runs = []
    for begin, end in pairwise([0, *edges, len(steps)]):
        limits = np.minimum.accumulate(np.r_[replaced_from[begin + 1 : end], LARGEST_STEP][::-1])[::-1]
        runs.append(begin + np.flatnonzero((steps[begin:end] != NO_STEP) & (steps[begin:end] < limits)))
    return runs


def _one_record_an_epoch(epochs: Floats) -> bool:
    whole = np.all((epochs >= 0) & (epochs == np.rint(epochs)))
    moves = np.diff(epochs)
    starts_again = (moves < 0) & (epochs[1:] <= 1)  # as where several fits follow each other
    repeats = np.count_nonzero(moves == 0)
    return bool(whole and np.all((moves >= 0) | starts_again) and repeats <= (1 - MOSTLY) * len(moves))


def _first_row(steps: Ints, last_old: int, first_new: int) -> int:
    return int(last_old + np.argmax(steps[last_old : first_new + 1] < steps[last_old]))


def _spread(column: Column | None, size: int) -> Floats:
    values = np.full(size, np.nan)
    if column is not None:
        values[column.rows] = np.where(np.abs(column.values) < LARGEST_STEP, column.values, np.nan)
    return values


def _whole(values: Floats) -> Ints:
    return np.where(values >= 0, np.rint(values), NO_STEP).astype(np.int64)


def _carried(steps: Ints, keep_gaps_at: Ints) -> Ints:
    """A row without a step, such as a printed evaluation, takes that of the row before."""
    carried = steps[np.maximum.accumulate(np.where(steps == NO_STEP, 0, np.arange(len(steps))))]
    carried[keep_gaps_at] = steps[keep_gaps_at]
    return carried


def _across_epochs(steps: Ints, lead_rows: Ints, epochs: Floats) -> Ints:
    """Plain loops often count their steps anew in each epoch."""
    at_lead = steps[lead_rows]
    wraps = np.flatnonzero((np.diff(at_lead) < 0) & (np.diff(epochs) == 1) & (at_lead[1:] != NO_STEP))
    offsets = np.zeros(len(steps), dtype=np.int64)
    offsets[lead_rows[wraps + 1]] = at_lead[wraps] + (at_lead[wraps + 1] == 0)
    return np.where(steps == NO_STEP, NO_STEP, steps + np.cumsum(offsets))


def _counted(epochs: Floats) -> Ints:
    """Numbers the records from 1. Where the epoch goes back, so does the count."""
    counts = np.arange(1, len(epochs) + 1)
    backs = np.flatnonzero(np.diff(epochs) < 0) + 1
    if len(backs) > MAX_RUNS:
        return counts
    for back in backs:
        earlier = np.flatnonzero(epochs[:back] < epochs[back])
        counts[back:] += (counts[earlier[-1]] if len(earlier) else 0) + 1 - counts[back]
    return counts


def _from_bars(bars: Bars, lead_rows: Ints, epochs: Floats) -> Ints | None:
    """The steps at which the progress bar stood, or None where it does not tell."""
    before, after = bars.before[lead_rows], bars.after[lead_rows]
    for positions in (before, after):
        if (interval := _usual_move(positions)) and _on_schedule(positions, interval):
            return _whole(positions)
    if interval := _usual_move(before):
        # The bar is drawn a few times a second at most, so it may lag behind the record.
        counted = _counted(epochs) * interval
        if np.mean((before <= counted) & (before > counted - interval)) >= MOSTLY:
            return counted
        due = np.where(before > 1, np.ceil(before / interval) * interval, before)
        steps = _whole(np.nan_to_num(due if np.mean(np.diff(due) == interval) >= MOSTLY else before, nan=1))
        if np.all(np.diff(steps) >= 0):
            order = np.arange(len(steps))
            return np.maximum.accumulate(steps - order) + order
        return steps
    # Buffered output parts the records from the bar, but they still share out the steps that it covered.
    counts = _counted(epochs)
    began_late = len(epochs) > 1 and epochs[0] > 2 * (epochs[1] - epochs[0]) > 0
    start = bars.first - 1 if began_late and bars.first else 0
    share = (bars.last - start) / counts.max()
    interval = int(share + 0.25)
    is_even = interval and share - interval < max(0.25, interval / counts.max())
    return start + counts * interval if is_even else None


def _usual_move(positions: Floats) -> int | None:
    """How far the bar moves from one record to the next, if it mostly does move."""
    moves = np.diff(positions)
    forward = np.sort(moves[moves > 0])
    return int(forward[len(forward) // 2]) if len(forward) and len(forward) >= MOSTLY * len(moves) else None


def _on_schedule(positions: Floats, interval: int) -> bool:
    """Trainer logs at multiples of its interval, and may also log the first step and the last."""
    if not np.all(positions > 0) or np.any(np.diff(positions) == 0):
        return False
    return bool(np.all((positions[:-1] % interval == 0) | (positions[:-1] == 1)))


def _between_records(steps: Ints, lead_rows: Ints, epochs: Floats) -> Ints:
    """An evaluation at an epoch's end falls between two records of the loss. Its epoch tells where."""
    known = lead_rows[np.isfinite(epochs[lead_rows])]
    if len(known) < 2 or np.any(np.diff(epochs[known]) <= 0) or np.any(np.diff(steps[known]) <= 0):
        return steps
    between = np.isfinite(epochs) & (epochs > epochs[known[0]])
    between[lead_rows] = False
    placed = np.interp(epochs, epochs[known], steps[known])
    return np.where(between, _whole(placed), steps)
