"""Which run of one recording goes with which of the other, and which step with which."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from trainwreck.compare.side import own_steps
from trainwreck.run.model import Run


@dataclass(frozen=True)
class Pair:
    """Two runs by their numbers, and what is added to each one's steps to line them up."""

    old: int
    new: int
    old_shift: int = 0
    new_shift: int = 0


def pair_up(old: Sequence[Run], new: Sequence[Run]) -> list[Pair]:
    """As many runs go together in order. Otherwise the last of each does, with the jobs that it was resumed from."""
    if len(old) == len(new):
        return [_lined_up(old, new, index, index) for index in range(len(old))]
    before, after = _last_jobs(old), _last_jobs(new)
    overlapping = [
        Pair(one, other, before[one], after[other])
        for one, other in product(before, after)
        if np.isin(own_steps(old[one]) + before[one], own_steps(new[other]) + after[other]).any()
    ]
    was_resumed = len(before) > 1 or len(after) > 1
    return overlapping if was_resumed and overlapping else [_lined_up(old, new, len(old) - 1, len(new) - 1)]


def resumed_from(runs: Sequence[Run], first: int) -> int:
    """The earliest run that this one goes on from, or itself."""
    while first and (_is_numbered_on(runs[first]) or _loaded_after(runs[first - 1], runs[first])):
        first -= 1
    return first


def _last_jobs(runs: Sequence[Run]) -> dict[int, int]:
    """The last run and those that it goes on from, in order, each with the shift of its steps."""
    first = resumed_from(runs, len(runs) - 1)
    shifts = {first: 0}
    for index in range(first + 1, len(runs)):
        saved_at = 0 if _is_numbered_on(runs[index]) else _loaded_after(runs[index - 1], runs[index])
        shifts[index] = saved_at and saved_at + shifts[index - 1]
    return shifts


def _is_numbered_on(run: Run) -> bool:
    return run.settings.get("first_step", 1) > 1


def _loaded_after(saved: Run, resumed: Run) -> int:
    """The step of `saved` whose weights `resumed` starts from, or 0. A plain loop counts from 1 again."""
    if not (saved.ranks and resumed.ranks):
        return 0
    start, checksums = resumed.settings["first_checksum"][0], saved.ranks[0].curve("checksum")
    if start is None or start == saved.settings["first_checksum"][0]:
        return 0
    return int(checksums.steps[checksums.values == start].max(initial=0))


def _lined_up(old: Sequence[Run], new: Sequence[Run], one: int, other: int) -> Pair:
    before, after = own_steps(old[one]), own_steps(new[other])
    if not (len(before) and len(after) and old[one].ranks and new[other].ranks):
        return Pair(one, other)
    if before[0] != after[0] and len(np.intersect1d(before, after)):
        return Pair(one, other)
    if 0 < (saved_at := _loaded_after(old[one], new[other])) < before[-1]:
        return Pair(one, other, 0, saved_at + 1 - int(after[0]))
    if 0 < (saved_at := _loaded_after(new[other], old[one])) < after[-1]:
        return Pair(one, other, saved_at + 1 - int(before[0]), 0)
    start = int(max(before[0], after[0]))
    return Pair(one, other, start - int(before[0]), start - int(after[0]))
