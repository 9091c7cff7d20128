"""Which of two runs ended better: by its findings, and by its loss on the same held-out rows."""

import math
from collections.abc import Collection, Sequence
from statistics import stdev

from trainwreck.analysis.alarms import with_alarms
from trainwreck.compare.result import Findings, HeldOut, HeldOutVerdict
from trainwreck.detectors import DETECTORS
from trainwreck.detectors.judge import judge
from trainwreck.run.measurements.evaluation import Evaluation, HeldOutLoss
from trainwreck.run.model import LabelledRun, Run

ROUNDING = 1e-3
# Student's t for 95%, by the number of batches. The last stands for any more.
_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 8: 2.36, 12: 2.20, 20: 2.09}


def changed_findings(old: Sequence[LabelledRun], new: Sequence[LabelledRun]) -> Findings:
    judged = [[with_alarms(judge(one.run), one.alarms, 0, DETECTORS) for one in runs] for runs in (old, new)]
    before, after = (
        list(dict.fromkeys(one.detector for each in side for one in each.findings if one.is_alarm))
        for side in judged
    )
    # One that could not look has not gone.
    looked = {name for each in judged[1] for name in (*each.passed, *each.not_applicable)}
    looked |= {one.detector for each in judged[1] for one in each.findings}
    return Findings(
        gone=[name for name in before if name not in after and name in looked],
        new=[name for name in after if name not in before],
        remaining=[name for name in before if name in after],
        not_checked=[name for name in before if name not in looked],
    )


def held_out(old: Run, new: Run) -> HeldOut | None:
    """Of each run's last evaluation. None unless both have one."""
    (old_step, before), (new_step, after) = _last_losses(old), _last_losses(new)
    if before and after:
        steps = old_step, new_step
        pairs = [(before[batch], after[batch]) for batch in sorted(before.keys() & after.keys())]
        if not pairs:
            return HeldOut("other-rows", _mean(before.values()), _mean(after.values()), steps, 0)
        verdict, sources = _verdict(pairs), {one.source for _, one in pairs}
        of_each = {_verdict([pair for pair in pairs if pair[1].source == source]) for source in sources}
        was, now = map(_mean, zip(*pairs, strict=True))
        return HeldOut(
            "mixed" if of_each - {verdict, "alike", "unknown"} else verdict, was, now, steps, len(pairs)
        )
    curves = old.curve("eval_loss"), new.curve("eval_loss")
    if not all(curves):
        return None
    steps = int(curves[0].steps[-1]), int(curves[1].steps[-1])
    return HeldOut("unknown", float(curves[0].values[-1]), float(curves[1].values[-1]), steps, 0)


def _mean(batches: Collection[HeldOutLoss]) -> float:
    return sum(one.loss for one in batches) / len(batches)


def _verdict(pairs: list[tuple[HeldOutLoss, HeldOutLoss]]) -> HeldOutVerdict:
    was, now = map(_mean, zip(*pairs, strict=True))
    changes = [after.loss - before.loss for before, after in pairs]
    if not (math.isfinite(was) and math.isfinite(now)):
        return "better" if math.isfinite(now) else "worse" if math.isfinite(was) else "unknown"
    if abs(now - was) <= ROUNDING * abs(was):
        return "alike"
    if len(changes) < min(_T):
        return "unknown"
    noise = _T[max(count for count in _T if count <= len(changes))] * stdev(changes) / math.sqrt(len(changes))
    return "alike" if abs(now - was) <= noise else "better" if now < was else "worse"


def _last_losses(run: Run) -> tuple[int, dict[int, HeldOutLoss]]:
    events = run.events_of(HeldOutLoss)
    last = events[-1].step if events else 0
    # Evaluations that follow nearly every step are not recorded for long, so this is not how the run ended.
    is_routine = any(one.routine for one in run.events_of(Evaluation))
    if (is_routine and last < run.last_step) or last < run.curve("eval_loss").steps.max(initial=0):
        return last, {}
    return last, {event.batch: event for event in events if event.step == last}
