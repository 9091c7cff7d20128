import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.made_results import case_result, results_of
from trainwreck.bench.case import Bound
from trainwreck.bench.collect import CURVE_POINTS, thinned
from trainwreck.bench.our_tool import opinion_of
from trainwreck.bench.scoring import Alarm, admission, score_case
from trainwreck.detectors.base import Detector, Fault
from trainwreck.run.model import Run, Series

SPIKE = Alarm("spike", None, delay=4)
RIGHT = Alarm("right", "right", delay=1)
WRONG = Alarm("wrong", "wrong", delay=0)


@pytest.mark.parametrize(
    ("broken", "fixed", "caught", "named", "delay", "false_alarms"),
    [
        ([[RIGHT, SPIKE], [RIGHT]], [[], []], True, True, 1, 0),
        ([[RIGHT], [SPIKE]], [[], []], True, False, 2.5, 0),
        ([[RIGHT], []], [[], []], False, False, None, 0),
        ([[WRONG, RIGHT]], [[]], True, False, 0, 0),
        ([[SPIKE]], [[SPIKE]], False, False, None, 1),
        ([[WRONG, SPIKE]], [[WRONG, RIGHT]], True, False, 4, 1),
    ],
)
def test_the_rule(broken, fixed, caught, named, delay, false_alarms):
    case = case_result(broken=[5] * len(broken), fixed=[1] * len(fixed))
    case.causes = ["right"]
    alarms = {"broken": broken, "fixed": fixed}
    score = score_case(case, {(run.arm, run.seed): alarms[run.arm][run.seed] for run in case.runs})
    assert (score.caught, score.cause_named, score.delay) == (caught, named, delay)
    assert (score.false_alarms, score.clean_runs) == (false_alarms, len(fixed))


@pytest.mark.parametrize(
    ("broken", "fixed", "caught", "clean_runs", "false_alarms"),
    [
        ([5, 5], [1, 1], False, 2, 0),
        ([5, 1], [1, 1], True, 2, 0),  # the seed without an alarm had nothing to catch
        ([1, 1], [1, 1], None, 4, 1),  # it does not bite, so the alarm is on a healthy run
        ([5, 5], [1, 5], False, 1, 0),
    ],
)
def test_only_a_run_that_fails_can_be_caught(broken, fixed, caught, clean_runs, false_alarms):
    case = case_result(broken=broken, fixed=fixed)
    alarms = {(run.arm, run.seed): [] for run in case.runs} | {("broken", 0): [RIGHT]}
    score = score_case(case, alarms)
    assert (score.caught, score.clean_runs, score.false_alarms) == (caught, clean_runs, false_alarms)
    totals = results_of(case.model_copy(update={"tools": {"it": score}})).tools["it"]
    assert (totals.cases, totals.caught) == (caught is not None, bool(caught))


def run_of(steps):
    return Run({"loss": Series.of(range(1, steps + 1), [1.0] * steps)})


def hindsight(severity):
    """Blames step 3, but only once it has seen step 10."""
    return Detector("late", lambda run: Fault(severity, "", "", step=3) if run.last_step >= 10 else None, "")


@pytest.mark.parametrize("steps", [10, 30])
def test_delay_counts_to_when_a_detector_could_speak_not_to_the_step_it_blames(steps):
    opinion = opinion_of([run_of(5), run_of(steps)], 3, [hindsight("warning")])
    assert opinion.alarms == (Alarm("late", None, delay=7),)
    assert opinion.findings[0].run == 1


def test_a_note_is_no_alarm():
    opinion = opinion_of([run_of(10)], 3, [hindsight("note")])
    assert (len(opinion.findings), opinion.alarms) == (1, ())


@pytest.mark.parametrize(
    ("outcomes", "refusal"),
    [
        ({"broken": [5, 6], "fixed": [1, 1.5], "hope": [3, 30]}, None),
        ({"broken": [0, 0.1], "fixed": [0.9, 1], "bound": Bound(at_least=0.5)}, None),
        ({"broken": [3, 6], "fixed": [1, 1.5]}, "spread"),
        ({"broken": [5, 6], "fixed": [1, 1.5], "hope": [3, 1]}, "`hope` met the bound"),
        ({"broken": [5, None], "fixed": [1, 1.5]}, "not finite"),
    ],
)
def test_admission(outcomes, refusal):
    verdict = admission(case_result(**outcomes))
    assert verdict.admitted == (refusal is None)
    assert (refusal or "") in (verdict.reason or "")


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(2, 3000), st.floats(0, 1))
def test_a_thinned_curve_keeps_its_spike_and_its_nan(length, where):
    spike = int(where * (length - 2))
    curve = [(step, 1.0) for step in range(length)]
    curve[spike : spike + 2] = [(spike, 9.0), (spike + 1, None)]
    kept = thinned(curve)
    assert {(spike, 9.0), (spike + 1, None)} <= set(kept) <= set(curve)
    assert len(kept) <= CURVE_POINTS + 3
