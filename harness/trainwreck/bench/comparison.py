"""What changed between two results, and which of it is a regression. docs/regressions.md gives the rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from trainwreck.bench.case import BROKEN, FIXED
from trainwreck.bench.results import OUR_TOOL, CaseResult, Results, RunResult, ToolScore
from trainwreck.bench.scoring import Alarm, score_case
from trainwreck.errors import InputError

Weight = Literal["regression", "improvement", "note"]
# How far an outcome may stray from the range that it had, and across the bound, and still be noise.
SHARE_OF_BOUND, SHARE_OF_GAP = 0.05, 0.1
# How far it must stray, on its own side, to be worth a note: of its distance from the bound, and of the bound.
DRIFT_OF_MARGIN, DRIFT_OF_BOUND = 0.5, 0.1
DELAY_TOLERANCE = 2  # steps


@dataclass(frozen=True)
class Change:
    case: str
    weight: Weight
    what: str
    detail: str = ""


@dataclass(frozen=True)
class Comparison:
    old: Results
    new: Results
    changes: tuple[Change, ...]
    compared: tuple[str, ...]
    unlike_revisions: int  # how many of those have revisions that were computed in different ways
    not_run: tuple[str, ...]  # what only the old results hold
    versions: dict[str, tuple[str | None, str | None]]  # only those that differ

    @property
    def regressed(self) -> bool:
        return any(change.weight == "regression" for change in self.changes)


def compare(old: Results, new: Results, for_library: bool = False) -> Comparison:
    """`for_library` judges as a library's maintainer does: a failure that is gone is good news."""
    require_device(old, new.environment.device)
    before = {case.id: case for case in old.everything}
    changes = [
        change for case in new.everything for change in _changes(before.get(case.id), case, for_library)
    ]
    changes.sort(key=lambda change: ("regression", "improvement", "note").index(change.weight))
    ran = {case.id for case in new.everything}
    pairs = [(before[case.id], case) for case in new.everything if case.id in before]
    both_ran = [(was, now) for was, now in pairs if "skipped" not in (was.status, now.status)]
    return Comparison(
        old,
        new,
        tuple(changes),
        compared=tuple(now.id for _, now in both_ran),
        unlike_revisions=sum(was.revision_covers != now.revision_covers for was, now in both_ran),
        not_run=tuple(name for name in before if name not in ran),
        versions=_versions(old, new, pairs),
    )


def require_device(old: Results, device: str) -> None:
    if old.environment.device != device:
        raise InputError(
            f"results from {old.environment.device} cannot be compared with results from {device}: "
            f"make a baseline with --device {device}"
        )


def _changes(old: CaseResult | None, new: CaseResult, for_library: bool) -> Iterator[Change]:
    if new.status == "skipped":
        yield Change(new.id, "note", "skipped", new.reason or "")
        return
    if old is None or old.status == "skipped":
        failed = not new.behaved and not for_library
        yield Change(new.id, "regression" if failed else "note", "has no baseline", new.reason or "")
        return
    if _was_edited(old, new):
        yield Change(new.id, "note", "its script or its scoring was edited")
    outcomes = [change for arm in new.arms for change in _arm_changes(old, new, arm, for_library)]
    yield from outcomes or _status_changes(old, new, for_library)
    yield from (change for arm in new.arms for change in _drift(old, new, arm))
    for tool in new.tools:
        if tool in old.tools:
            yield from _tool_changes(old, new, tool, for_library)


def _was_edited(old: CaseResult, new: CaseResult) -> bool:
    if not (old.revision and new.revision):
        return False
    if old.revision_covers == new.revision_covers:
        return old.revision != new.revision
    return (old.bound, old.causes) != (new.bound, new.causes)


def _arm_changes(old: CaseResult, new: CaseResult, arm: str, for_library: bool) -> Iterator[Change]:
    """Only the seeds that both hold are compared."""
    before = {run.seed: run for run in old.runs if run.arm == arm}
    pairs = [(before[run.seed], run) for run in new.runs if run.arm == arm and run.seed in before]
    cures = new.arms[arm].should_meet_bound
    if crashed := [now for was, now in pairs if now.error and not was.error]:
        # A library's fix is often to refuse the mistake with an error.
        weight: Weight = "note" if for_library and not cures else "regression"
        yield Change(new.id, weight, f"`{arm}` now ends in an error", crashed[0].error or "")
        return
    moved = [(was, now) for was, now in pairs if not now.error and (was.error or _meets(was) != _meets(now))]
    if not moved:
        return
    was, now = max(moved, key=lambda pair: (not _is_noise(old, *pair), _meets(pair[1]) != cures))
    detail = _detail(was, now)
    if _is_noise(old, was, now):
        yield Change(new.id, "note", f"`{arm}` crossed its bound, within the tolerance", detail)
        return
    better = _meets(now) if for_library else _meets(now) == cures
    yield Change(new.id, "improvement" if better else "regression", _moved(new, arm, _meets(now)), detail)


def _drift(old: CaseResult, new: CaseResult, arm: str) -> Iterator[Change]:
    """An outcome that moved far and kept to its side of the bound: a fix that is wearing thin, say."""
    before = {run.seed: run for run in old.finished(arm) if run.outcome is not None}
    own = old.outcomes(arm)
    if not own or (old.measure, old.bound) != (new.measure, new.bound):
        return
    limit, strayed = old.bound.limit, []
    margin = min(abs(outcome - limit) for outcome in own)
    far = max(max(own) - min(own), DRIFT_OF_MARGIN * margin, DRIFT_OF_BOUND * abs(limit))
    for now in new.finished(arm):
        was = before.get(now.seed)
        if was and now.outcome is not None and _meets(was) == _meets(now):
            strayed.append((max(min(own) - now.outcome, now.outcome - max(own)), was, now))
    if strayed and (worst := max(strayed, key=lambda entry: entry[0]))[0] > far:
        yield Change(new.id, "note", f"`{arm}` drifted far on its side of the bound", _detail(*worst[1:]))


def _detail(was: RunResult, now: RunResult) -> str:
    return f"seed {now.seed}: {_outcome(was)}, now {_outcome(now)}; a healthy run has {now.bound}"


def _status_changes(old: CaseResult, new: CaseResult, for_library: bool) -> Iterator[Change]:
    """What no pair of runs explains: a failed preparation, or runs that only one side has."""
    if old.status == new.status or (old.behaved and new.behaved):
        return
    before, after = ({(run.arm, run.seed) for run in case.runs} for case in (old, new))
    what, reason = f"was {old.status}, is {new.status}", new.reason or ""
    if new.behaved:
        if before <= after:
            yield Change(new.id, "improvement", what)
        return
    extra = [run for run in new.runs if (run.arm, run.seed) not in before]
    if any(run.error or _meets(run) != new.arms[run.arm].should_meet_bound for run in extra):
        yield Change(new.id, "note", f"{what} on runs that the baseline lacks", reason)
    elif old.behaved or new.status == "error":
        excused = for_library and new.status != "error"
        yield Change(new.id, "note" if excused else "regression", what, reason)


def _tool_changes(old: CaseResult, new: CaseResult, tool: str, for_library: bool) -> Iterator[Change]:
    was, now = old.tools[tool], new.tools[tool]
    if was.status != "ran":
        return
    # Where the failure is gone, nothing is left to catch. And a detector's miss is no library's fault.
    loss: Weight = "note" if for_library or any(map(_meets, new.finished(BROKEN))) else "regression"
    if now.status != "ran":
        if new.status != "error":
            yield Change(new.id, loss, f"{tool} no longer runs", now.status)
        return
    if new.seeds > old.seeds:
        if tool != OUR_TOOL:
            return  # only its score over all the seeds is known
        now = _our_score(new, old.seeds)

    for name, before, after in (
        ("catch", was.caught, now.caught),
        ("cause", was.cause_named, now.cause_named),
    ):
        if before and not after:
            yield Change(new.id, loss, f"{tool} lost the {name}")
        elif after and not before and new.seeds >= old.seeds:
            yield Change(new.id, "improvement", f"{tool} gained the {name}")
    timed = was.delay is not None and now.delay is not None and new.seeds >= old.seeds
    if timed and abs((now.delay or 0) - (was.delay or 0)) > DELAY_TOLERANCE:
        yield Change(new.id, "note", f"{tool} has another delay", f"{was.delay:g} steps, now {now.delay:g}")

    yield from _false_alarm_changes(old, new, tool)


def _false_alarm_changes(old: CaseResult, new: CaseResult, tool: str) -> Iterator[Change]:
    """An alarm does not become new because its run crossed the bound, as when a library makes a mistake harmless."""
    was, now, kinds = old.tools[tool].false_alarms, new.tools[tool].false_alarms, []
    if tool == OUR_TOOL:
        arms = [new.healthy_arm, *[BROKEN] * (old.is_gone and new.is_gone)]
        before, after = (
            [run.alarms for arm in arms for run in case.finished(arm) if run.seed < old.seeds and run.alarms]
            for case in (old, new)
        )
        was, now, kinds = len(before), len(after), sorted(set().union(*after) - set().union(*before))
    elif old.bites != new.bites:
        return
    # An alarm that was already borderline may fire on one more seed.
    if kinds or now > was + bool(was):
        yield Change(new.id, "regression", f"{tool} has a new false alarm", ", ".join(kinds))
    elif was and not now and new.seeds >= old.seeds:
        yield Change(new.id, "improvement", f"{tool} has no false alarm any more")


def _our_score(case: CaseResult, seeds: int) -> ToolScore:
    """On the first `seeds` seeds alone."""
    alarms = {
        (run.arm, run.seed): [Alarm(kind, kind if kind in _causes(run) else None) for kind in run.alarms]
        for run in case.runs
        if run.seed < seeds
    }
    first = case.model_copy(update={"runs": [run for run in case.runs if run.seed < seeds]})
    return score_case(first, alarms)


def _causes(run: RunResult) -> set[object]:
    return {finding.get("detector") for finding in run.findings if finding.get("kind") == "cause"}


def _meets(run: RunResult) -> bool:
    return run.bound.is_met_by(run.outcome)


def _is_noise(old: CaseResult, was: RunResult, now: RunResult) -> bool:
    """Another CPU rounds otherwise, which can move a run as another seed would, and a little further."""
    if was.outcome is None or now.outcome is None:
        return False
    own, broken, fixed = map(old.outcomes, (now.arm, BROKEN, FIXED))
    gap = min((abs(one - other) for one in broken for other in fixed), default=0.0)
    # A gap of orders of magnitude must not excuse a move that is large beside the bound.
    limit = abs(old.bound.limit)
    tolerance = max(SHARE_OF_BOUND * limit, SHARE_OF_GAP * min(gap, limit))
    return min(own) - tolerance <= now.outcome <= max(own) + tolerance


def _moved(case: CaseResult, arm: str, meets: bool) -> str:
    if arm == BROKEN:
        return "stopped reproducing" if meets else "started reproducing"
    if case.is_control:
        return "learns again" if meets else "stopped learning"
    return f"{'the fix' if arm == FIXED else f'`{arm}`'} {'started' if meets else 'stopped'} working"


def _outcome(run: RunResult) -> str:
    return "an error" if run.error else "not finite" if run.outcome is None else f"{run.outcome:.4g}"


def _versions(
    old: Results, new: Results, pairs: Sequence[tuple[CaseResult, CaseResult]]
) -> dict[str, tuple[str | None, str | None]]:
    sides = [(old.environment.versions, new.environment.versions)]
    for was, now in pairs:
        sides.append(
            ((was.environment or old.environment).versions, (now.environment or new.environment).versions)
        )
        if was.models and now.models:
            sides.append((was.models, now.models))
    return {
        name: (before.get(name), after.get(name))
        for before, after in reversed(sides)
        for name in before | after
        if before.get(name) != after.get(name)
    }
