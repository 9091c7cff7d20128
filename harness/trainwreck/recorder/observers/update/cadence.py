"""When the observers of this stage look, and how they sum up a set of weights."""

from collections.abc import Sequence
from typing import Any

from trainwreck.run.events.update import Tally

FIRST_LOOKS = 3
WIDEST_GAP = 2048
NAMES_KEPT = 6


def next_look(nth_step: int) -> int:
    """The first of the steps 1, 2, 3, 8, 32, 128, 512, 2048, 4096, 6144, ... that is after `nth_step`."""
    if nth_step < FIRST_LOOKS:
        return nth_step + 1
    step = 8
    while step <= nth_step:
        step = min(4 * step, step + WIDEST_GAP)
    return step


def is_look(nth_step: int) -> bool:
    return next_look(nth_step - 1) == nth_step


def tally(named: Sequence[tuple[str, Any]]) -> Tally:
    values = sum(weight.numel() for _, weight in named)
    return Tally(tensors=len(named), values=values, names=[name for name, _ in named[:NAMES_KEPT]])
