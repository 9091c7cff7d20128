"""Decides when a growing run is judged again: at once on news, and otherwise as seldom as its cost asks."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trainwreck.run.recording.process import RankLog
from trainwreck.run.records.base import Named
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.graph import Graph
from trainwreck.run.records.memory import MemoryPeaks
from trainwreck.run.records.pauses import Pause
from trainwreck.run.records.progress import Layers
from trainwreck.run.records.state import State

ROUTINE_SHARE = 0.001  # of one core
MAX_PAUSE_SECONDS = 120.0
# A spike shows only some steps later, and a step is judged once every rank has reported it.
FOLLOW_UPS = 2
FOLLOW_UP_SHARE = 0.01
LEAP = 1.5  # times the highest recent loss
_RECENT_LOSSES = 200
_NO_NEWS = (Layers, MemoryPeaks, Batch, Graph, Named, State)  # of the last four, what is derived is the news


@dataclass
class Pace:
    """Of one run."""

    # By rank: its last step, its number of events, and its number of blind spots with its ending.
    _seen: dict[Path, tuple[int, int, object]] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)
    _has_grown: bool = False
    _follow_ups: int = 0
    _judged_at: float = -math.inf
    _cost: float = 0.0

    def is_due(self, logs: Sequence[RankLog], now: float) -> bool:
        if any([self._has_news(log) for log in logs]):  # noqa: C419  # every rank's is taken in
            return True
        share = FOLLOW_UP_SHARE if self._follow_ups else ROUTINE_SHARE
        return self._has_grown and now >= self._judged_at + min(self._cost / share, MAX_PAUSE_SECONDS)

    def judged(self, now: float, cost: float) -> None:
        # The first judgement also pays for imports and caches.
        self._cost = cost if self._judged_at > -math.inf else cost / 10
        self._judged_at, self._has_grown = now, False
        self._follow_ups = max(self._follow_ups - 1, 0)

    def _has_news(self, log: RankLog) -> bool:
        step, events_taken, state_before = self._seen.get(log.stem, (0, 0, (0, "unknown")))
        state = (len(log.blind_spots), log.ending.how)
        self._seen[log.stem] = log.last_step, log.events_taken, state
        events = log.events[len(log.events) - min(log.events_taken - events_taken, len(log.events)) :]
        news = [event.kind for event in events if not isinstance(event, _NO_NEWS)]
        losses = _odd_losses(log, log.last_step - step)
        self._has_grown |= bool(events) or log.last_step > step
        is_news = state != state_before
        for kind in {*news, *losses}:
            # What keeps coming is routine: only the 1st, 4th, 16th time and so on is news.
            self._counts[kind] += 1
            if kind == Pause.kind or math.log(self._counts[kind], 4) % 1 < 1e-9:
                is_news = True
                for_other_ranks = FOLLOW_UPS if log.world_size > 1 else 0
                self._follow_ups = FOLLOW_UPS + 1 if losses else max(self._follow_ups, for_other_ranks)
        return is_news


def _odd_losses(log: RankLog, new_steps: int) -> list[str]:
    if new_steps <= 0 or "loss" not in log.measured:
        return []
    losses = log.measured["loss"].values
    new, recent = losses[-new_steps:], losses[-new_steps - _RECENT_LOSSES : -new_steps]
    if not math.isfinite(sum(new)):
        return ["a loss that is not finite"]
    if recent and max(new) > LEAP * abs(max(recent)):
        return ["a leap"]
    return [] if any(new) else ["a loss of zero"]
