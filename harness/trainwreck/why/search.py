"""Runs the first steps of a command as they are, and then again with one change each time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from trainwreck.detectors.judge import Finding, in_reading_order
from trainwreck.errors import InputError
from trainwreck.recorder.process.options import Experiment
from trainwreck.run.model import Run
from trainwreck.sandbox.run import Trial
from trainwreck.sandbox.verdict import UNFINISHED, judge_trial
from trainwreck.why import changes
from trainwreck.why.advice import edits_for
from trainwreck.why.answer import Answer, NotTried, Tried, best_first
from trainwreck.why.course import FEWEST_STEPS, Course, is_warming_up
from trainwreck.why.symptoms import (
    FLAT,
    NOT_LEARNING,
    Observed,
    Symptom,
    harm_done,
    may_be_rising,
    symptom_stays,
    symptoms_of,
    why_no_cure,
)

BY_CHANCE = "the script does as well with no change, when it is run again"
ONLY_FASTER = "it only learns faster"
SAME_LOSSES = 1e-4  # relative


class Stopped(Exception):
    """There is no time for this run. The message says why."""


@dataclass(frozen=True)
class Attempt:
    trial: Trial
    last_words: str = ""  # what the script printed last


Runner = Callable[[Experiment], Attempt]


def find_out_why(run: Runner, steps: int, ignore: Sequence[str] = (), scripts: Sequence[Path] = ()) -> Answer:
    first = run(Experiment())
    outcome = judge_trial(first.trial, steps, ignore)
    if outcome.early_failure:
        raise InputError(outcome.early_failure)
    findings = outcome.diagnosis.findings
    seen = _observed(first.trial, findings) or [Observed(Run({}), findings)]
    cases = [
        (index, [one for one in symptoms_of(plain) if one.name not in ignore])
        for index, plain in enumerate(seen)
    ]
    index, symptoms = max(cases, key=lambda case: _urgency(seen[case[0]], case[1]))
    plain = seen[index]
    answer = Answer(findings, plain.course, symptoms, shortfall=outcome.shortfall)
    if not symptoms:
        return _with_caveats(answer, plain.run)
    answer = _Search(run, steps, ignore, scripts, index, plain, symptoms).carry_out(answer)
    if answer.verdict == "no-symptom":
        return answer
    unreported = [one.as_finding(index) for one in answer.symptoms if one.name not in plain.alarms]
    return replace(answer, findings=in_reading_order([*findings, *unreported]))


def _urgency(plain: Observed, symptoms: Sequence[Symptom]) -> tuple[bool, bool, int]:
    """Of one of a script's runs."""
    return any(one.sure for one in symptoms), bool(symptoms), plain.course.steps


def _observed(trial: Trial, findings: Sequence[Finding]) -> list[Observed]:
    """Code that fails only because we stopped the script is no symptom."""
    seen = [Observed(run, [one for one in findings if one.run == at]) for at, run in enumerate(trial.runs)]
    return list(map(_without_its_ending, seen)) if trial.braked else seen


def _without_its_ending(seen: Observed) -> Observed:
    return replace(seen, findings=[one for one in seen.findings if one.detector != UNFINISHED])


def _with_caveats(answer: Answer, plain: Run) -> Answer:
    if answer.plain.steps < FEWEST_STEPS and not answer.shortfall:
        why = f"Only {answer.plain.steps} steps were seen, and it takes {FEWEST_STEPS} to judge a curve."
        return replace(answer, shortfall=why)
    if is_warming_up(plain):
        return replace(answer, notes=["The rate was still warming up. To see it at its peak, raise --steps."])
    return answer


@dataclass
class _Search:
    run: Runner
    steps: int
    ignore: Sequence[str]
    scripts: Sequence[Path]
    index: int  # of the script's run that has the symptoms
    plain: Observed
    symptoms: Sequence[Symptom]
    repeat: Observed | None = None
    why_no_repeat: str | None = None

    @cached_property
    def untrained(self) -> Course | None:
        """At a rate of 0, each step shows what its batch costs the model that training began with."""
        if changes.why_needless(changes.LOWER, self.plain, self.symptoms):
            return None
        still = self._observe(Experiment(changes.LOWER, 0.0))
        if isinstance(still, str) or still.course.steps != self.plain.course.steps:
            return None
        return still.course if still.course.is_finite else None

    def carry_out(self, answer: Answer) -> Answer:
        if may_be_rising(self.plain, self.symptoms) and self.untrained:
            self.symptoms = harm_done(self.plain, self.untrained) or self.symptoms
        tried: list[Tried] = []
        not_tried: list[NotTried] = []
        for change in changes.likeliest_first(self.plain, self.symptoms):
            if reason := changes.why_needless(change, self.plain, self.symptoms):
                not_tried.append(NotTried(change, reason, applicable=False))
            elif isinstance(result := self._try(change, any(one.helped for one in tried)), Tried):
                tried.append(result)
            else:
                not_tried.append(result)
        return replace(
            answer,
            symptoms=self.symptoms,
            experiments=best_first(tried, self.plain.suspects),
            not_tried=not_tried,
            repeat=self.repeat.course if self.repeat else None,
            notes=[f"The plain run was not repeated: {self.why_no_repeat}."] if self.why_no_repeat else [],
        )

    def _try(self, change: str, is_cured: bool) -> Tried | NotTried:
        """A rate is moved further and further, unless another change has already helped."""
        results: list[Tried] = []
        previous = self.plain
        for factor in changes.factors(change, self.plain.run)[: 1 if is_cured else None]:
            changed = self._observe(Experiment(change, factor))
            if isinstance(changed, Observed):
                reason = changes.why_not_in_force(change, factor, self.plain.run, changed.run)
                changed = f"it did not take effect: {reason}" if reason else changed
            if isinstance(changed, str):
                if not results:
                    return NotTried(change, changed)
                break
            results.append(self._judge(change, factor, changed))
            is_settled = results[-1].reason in (None, BY_CHANCE, ONLY_FASTER)
            if is_settled or self._is_far_enough(change, previous, changed):
                break
            previous = changed
        best = max(results, key=lambda one: (one.helped, one.gain))
        return replace(best, factors_tried=[one.factor for one in results if one.factor])

    def _is_far_enough(self, change: str, previous: Observed, changed: Observed) -> bool:
        names = {symptom.name for symptom in symptoms_of(changed)}
        if change == changes.HIGHER:
            return bool(names - {FLAT} - {symptom.name for symptom in self.symptoms})
        before, after = previous.course.values, changed.course.values
        # Two runs that end in NaN do not count as the same: a rate can be a thousand times too high.
        has_no_effect = len(before) == len(after) and np.allclose(before, after, rtol=SAME_LOSSES, atol=0)
        fails_untrained = not np.isfinite(after[:1]).all()
        return has_no_effect or fails_untrained or (FLAT in names and previous is not self.plain)

    def _observe(self, experiment: Experiment) -> Observed | str:
        """The run, or why there is none to judge."""
        try:
            attempt = self.run(experiment)
        except Stopped as stop:
            return str(stop)
        trial = attempt.trial
        seen = _observed(trial, judge_trial(trial, self.steps, self.ignore).diagnosis.findings)
        changed = seen[self.index] if self.index < len(seen) else None
        if changed and changed.course.steps >= self.plain.course.steps > 0:
            # What a change breaks after the training says nothing about the training.
            return changed if UNFINISHED in self.plain.alarms else _without_its_ending(changed)
        if trial.cut:
            return trial.cut.reason[0].lower() + trial.cut.reason[1:]
        # A script may give up on a NaN.
        gave_up = changed and set(changed.shown) - {UNFINISHED}
        if changed and (gave_up or not trial.status or UNFINISHED in self.plain.alarms):
            return changed
        return f"the script failed: {attempt.last_words}" if trial.status else "the script did not train"

    def _judge(self, change: str, factor: float, changed: Observed) -> Tried:
        gain = changed.course.gain_over(self.plain.course)
        # A noisy curve whose rate is that close to a good one is slow, and not stuck.
        is_only_slow = factor == 10 and gain and not any(symptom.sure for symptom in self.symptoms)
        reason = ONLY_FASTER if is_only_slow else why_no_cure(self.plain, self.symptoms, changed)
        # Batches differ more than a few steps of learning do, unless the same ones are compared.
        if reason == NOT_LEARNING and gain and change != "shuffled" and self.untrained:
            reason = why_no_cure(self.plain, self.symptoms, changed, self.untrained)
        reason = reason or self._by_chance()
        return Tried(
            change,
            changed.course,
            reason,
            gain=gain,
            factor=None if factor == 1 else factor,
            alarms=changed.alarms,
            symptom_stays=symptom_stays(self.symptoms, changed),
            edits=() if reason else edits_for(change, factor, self.plain.run, changed.run, self.scripts),
        )

    def _by_chance(self) -> str | None:
        """No change gets the credit for what a second try does too."""
        if self.repeat is None and self.why_no_repeat is None:
            again = self._observe(Experiment(seed=1))
            self.repeat, self.why_no_repeat = (None, again) if isinstance(again, str) else (again, None)
        if self.repeat is not None and why_no_cure(self.plain, self.symptoms, self.repeat) is None:
            return BY_CHANCE
        return None
