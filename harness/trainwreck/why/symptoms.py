"""What is wrong with the first steps of a run, and whether another run is free of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainwreck.detectors.judge import Finding
from trainwreck.detectors.symptoms.curves import figure
from trainwreck.detectors.symptoms.stats import fall, median
from trainwreck.run.model import Run
from trainwreck.why.course import FEWEST_STEPS, MIN_GAIN, SIGMAS, Course, has_no_level, is_warming_up

FLAT, RISING, SPIKE = "no-learning", "divergence", "spike"
NOT_LEARNING = "the model does not learn"
FEWEST_FOR_FLAT = 8
PRECISION = 0.1  # a curve is surely flat where a gain of this share would have shown
LARGE_RISE, HUGE_RISE = 2.0, 8.0  # times the first loss
LARGE_GAIN = 0.3  # which turns a suspicion into a symptom
SPIKE_LEFT = 0.8  # of its height, at most
# Causes whose harm may show in no curve of a short run, and the change that takes each away.
REMOVED_BY = {
    "fp16-overflow": "float32",
    "fp16-epsilon": "float32",
    "updates-round-away": "float32",
    "precision-changes-output": "float32",
    "autocast-cache-stale": "float32",
    "data-not-shuffled": "shuffled",
    "clipping-misplaced": "no-clipping",
    "no-gradient": "no-checkpointing",
}
_BESIDE_THE_CURVES = {*REMOVED_BY, "overfit", "zero-lr"}
# These harm the level of the loss, so a cure must lower it.
_OF_THE_LEVEL = {FLAT, RISING, *REMOVED_BY} - {"fp16-overflow", "fp16-epsilon", "data-not-shuffled"}


@dataclass(frozen=True)
class Symptom:
    name: str  # of the detector that would report it in a longer run
    message: str
    step: int | None = None
    sure: bool = True  # otherwise noise could explain it, and only a far better run shows that it is real

    def as_finding(self, run: int) -> Finding:
        fix = "Make the change that helps, if there is one."
        return Finding(self.name, "symptom", None, "warning", run, self.step, None, self.message, {}, fix)


@dataclass(frozen=True)
class Observed:
    """One run, with the findings on it."""

    run: Run
    findings: Sequence[Finding]

    @property
    def course(self) -> Course:
        return Course.of(self.run)

    @property
    def alarms(self) -> list[str]:
        return [finding.detector for finding in self.findings if finding.is_alarm]

    @property
    def shown(self) -> list[str]:
        """The alarms that are symptoms."""
        return [one.detector for one in self.findings if one.is_alarm and one.kind == "symptom"]

    @property
    def suspects(self) -> set[str]:
        """The changes at which a finding points."""
        return {change for finding in self.findings if (change := _removed_by(finding))}


def symptoms_of(seen: Observed) -> list[Symptom]:
    """The plainest first."""
    symptoms = [_of(one) for one in seen.findings if one.kind == "symptom" and one.is_alarm]
    short = None if {FLAT, RISING} & set(seen.alarms) else _in_a_short_run(seen)
    causes = [_of(one) for one in seen.findings if _removed_by(one)]
    found = filter(None, [short, *symptoms, *causes])
    return sorted(found, key=lambda symptom: (not symptom.sure, symptom.name == "unfinished"))


def _removed_by(finding: Finding) -> str | None:
    is_other_cut = finding.detector == "no-gradient" and finding.evidence.get("reason") != "checkpoint"
    return REMOVED_BY.get(finding.detector) if finding.is_alarm and not is_other_cut else None


def _of(finding: Finding) -> Symptom:
    return Symptom(finding.detector, finding.message.partition("\n")[0], finding.step)


def _in_a_short_run(seen: Observed) -> Symptom | None:
    """The detectors must not cry wolf, and so wait for more steps than `why` takes. Here the user has asked."""
    run, course = seen.run, seen.course
    costs, count = course.costs, course.steps
    if count < FEWEST_STEPS or not course.is_finite or has_no_level(run) or course.curve != "loss":
        return None
    first, last = float(costs[0]), median(costs[-max(count // 3, 3) :])
    if course.bursts or (first > 0 and last > LARGE_RISE * first):
        top = int(costs.argmax())
        message = f"The loss rises from {figure(first)} to {figure(costs[top])} within {top + 1} steps."
        # The first loss of a small batch can be low by chance, but then the next ones do not climb further.
        if last > LARGE_RISE * costs[:2].max() or last > HUGE_RISE * first:
            return Symptom(RISING, message)
        return Symptom(SPIKE, message, sure=course.peak > HUGE_RISE * first)
    is_resumed = run.settings.get("first_step", 1) > 1
    has_gradient = run.curve("grad_norm").values.any() or not len(run.curve("grad_norm"))
    if course.learns or count < FEWEST_FOR_FLAT or is_resumed or (is_warming_up(run) and has_gradient):
        return None
    drop, error = fall(costs, count // 3)
    head = median(costs[: count // 3])
    if -drop > max(SIGMAS * error, PRECISION * course.scale):
        return Symptom(RISING, f"The loss rises from {figure(head)} to {figure(last)} in {count} steps.")
    is_steady = max(drop, 0) + SIGMAS * error <= PRECISION * course.scale and drop <= MIN_GAIN * course.scale
    # At its usual rate, a preference loss barely leaves ln 2.
    is_slow_by_nature = bool(run.settings.get("objective")) and abs(course.scale - math.log(2)) < MIN_GAIN
    has_a_cause = any(one.kind == "cause" and one.severity == "error" for one in seen.findings)
    message = f"The loss does not fall in {count} steps: {figure(head)} in the first third, {figure(last)} in the last."
    return Symptom(FLAT, message, sure=(is_steady and not is_slow_by_nature) or has_a_cause)


def may_be_rising(plain: Observed, symptoms: Sequence[Symptom]) -> bool:
    course = plain.course
    is_in_doubt = course.curve == "loss" and not any(one.sure for one in symptoms)
    return is_in_doubt and (course.end or 0) > (1 + LARGE_GAIN) * (course.start or math.inf)


def harm_done(plain: Observed, untrained: Course) -> list[Symptom]:
    if untrained.gain_over(plain.course) <= LARGE_GAIN:
        return []
    message = (
        f"Training makes the model worse: its loss ends at {figure(plain.course.end or 0)}, "
        f"and that of the untrained model is {figure(untrained.end or 0)} on the same batches."
    )
    return [Symptom(RISING, message)]


def symptom_stays(symptoms: Sequence[Symptom], changed: Observed) -> bool:
    def kinds(found: Sequence[Symptom]) -> set[str]:
        return {RISING if one.name == SPIKE else one.name for one in found if one.sure}

    return bool(kinds(symptoms) & kinds(symptoms_of(changed)))


def why_no_cure(
    plain: Observed, symptoms: Sequence[Symptom], changed: Observed, untrained: Course | None = None
) -> str | None:
    """None where the symptoms are gone and the model learns, each beyond the noise."""
    before, after = plain.course, changed.course
    sure = {symptom.name for symptom in symptoms if symptom.sure}
    # A run can have two faults. The cure of what shows in its curves need not remove the other.
    names = sure - _BESIDE_THE_CURVES or sure or {symptom.name for symptom in symptoms}
    left = [name for name in changed.alarms if name in names]
    left += [name for name in changed.shown if name not in _BESIDE_THE_CURVES]
    if left:
        return f"{'still' if left[0] in names else 'now'} {left[0]}"
    is_flat = any(symptom.name == FLAT for symptom in symptoms)
    learns = after.learns or (is_flat and after.pulls_ahead_of(before)) or has_no_level(changed.run)
    learns = learns or (untrained is not None and after.gain_over(untrained) > 0)
    if any(symptom.name in (RISING, SPIKE) and symptom.sure for symptom in symptoms_of(changed)):
        return "the loss still rises" if names & {RISING, SPIKE} else "the loss now rises"
    if not learns:
        return NOT_LEARNING if len(after.costs) >= FEWEST_STEPS else "too few steps to see it learn"
    # On sorted data a model can do well by guessing the last class, so its level is no yardstick.
    is_of_the_level = names & _OF_THE_LEVEL and "data-not-shuffled" not in plain.alarms
    if not sure and after.gain_over(before, 2 * SIGMAS) <= LARGE_GAIN:
        return "not much better"
    if is_of_the_level and not after.gain_over(before):
        return "no better than noise"
    if any(_spike_stays(plain.run, changed.run, one.step) for one in symptoms if one.name == SPIKE):
        return "still spike"
    return None


def _spike_stays(plain: Run, changed: Run, step: int | None) -> bool:
    """A spike that slips just under the detector's threshold has not gone."""
    heights = []
    for curve in (run.curve("loss") for run in (plain, changed)):
        at = int(np.searchsorted(curve.steps, step or 0))
        if not 0 < at < len(curve):
            return False
        heights.append(curve.values[at : at + 3].max() - median(curve.values[max(at - 5, 0) : at]))
    return bool(heights[1] > SPIKE_LEFT * heights[0] > 0)
