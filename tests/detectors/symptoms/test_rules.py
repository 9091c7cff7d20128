"""Each detector's edges: what is healthy although it looks odd, and the least that is a fault."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from detectors.symptoms.families import alarms, decay, jitter, judged, run_of
from trainwreck.detectors.symptoms import SYMPTOMS
from trainwreck.detectors.symptoms.likely_causes import ADVICE
from trainwreck.run.model import Series

CASES = Path(__file__).parents[3] / "cases"


def noisy(level, steps=200, sigma=0.03):
    return level * jitter(np.random.default_rng(0), steps, sigma)


def learning(steps=200):
    return noisy(decay(steps, 3, 1), steps)


def with_value(values, places, value):
    values[places] = value
    return values


@pytest.mark.parametrize("count", range(8))
def test_too_few_records_are_undecided(count):
    loss = np.linspace(3, 2, count)
    assert (
        judged(run_of(100, loss=loss, eval_loss=loss, grad_norm=loss, learning_rate=loss)).verdict
        == "undecided"
    )


def test_one_nan_is_enough_to_decide():
    assert alarms(run_of(loss=[2.0, np.nan]))["nonfinite"].step == 2


def test_a_scaler_that_finds_its_scale_is_healthy_at_every_step():
    norms = with_value(noisy(1.0), [*range(12), 30, 150], np.inf)
    run = run_of(loss=learning(), grad_norm=norms, learning_rate=np.clip(np.arange(200) - 12, 0, 20) * 1e-5)
    assert not any(alarms(run.until(step)) for step in [*range(40), 151, 200])


@pytest.mark.parametrize("skipped", [slice(0, None), slice(170, None), slice(0, None, 4)])
def test_more_skips_than_a_scaler_needs_are_reported(skipped):
    assert set(alarms(run_of(loss=learning(), grad_norm=with_value(noisy(1.0), skipped, np.nan)))) == {
        "nonfinite"
    }


def test_a_zero_loss_beside_a_nan_gradient_is_a_hidden_nan():
    found = alarms(run_of(loss=[0.0, 0.0], grad_norm=[np.nan, np.nan]))
    assert "how Trainer logs a NaN" in found["nonfinite"].message


def test_a_recorded_nan_says_what_the_log_showed():
    run = run_of(loss=with_value(learning(20), 4, np.nan))
    run = replace(run, logged=run_of(loss=with_value(learning(20), 4, 0.0)).curves)
    assert set(alarms(run)) == {"nonfinite"}
    assert "showed 0.0 at 1 of these steps" in alarms(run)["nonfinite"].message


def test_a_loss_that_rounds_to_zero_is_a_note():
    findings = judged(run_of(loss=np.round(2 * np.exp(-np.arange(100) / 8), 4))).findings
    assert [(finding.detector, finding.severity) for finding in findings] == [("zero-loss", "note")]


def test_a_policy_run_is_judged_by_its_reward():
    assert not alarms(run_of(5, loss=np.zeros(60), reward=noisy(np.linspace(0.2, 0.8, 60), 60)))
    assert set(alarms(run_of(5, loss=np.zeros(60), reward=noisy(0.5, 60)))) == {"no-learning"}


def test_a_lone_spike_gives_its_step_and_its_gradient():
    run = run_of(loss=with_value(learning(), 120, 4.0), grad_norm=with_value(noisy(1.0), 120, 9.0))
    spike = alarms(run)["spike"]
    assert (spike.step, spike.evidence["peak_loss"], spike.evidence["peak_grad_norm"]) == (121, 4.0, 9.0)
    assert "has not come down yet" in alarms(run.until(121))["spike"].message


def test_a_jump_that_stays_is_divergence_and_no_spike():
    found = alarms(run_of(loss=learning() + 6 * (np.arange(200) >= 120)))
    assert {name: finding.step for name, finding in found.items()} == {"divergence": 121}


def test_divergence_late_in_a_long_run_is_found():
    loss = learning(5000) + 6 * (np.arange(5000) >= 4900)
    assert alarms(run_of(loss=loss))["divergence"].step == 4901


def test_a_smooth_climb_is_dated_from_its_foot_and_a_rerun_must_go_further():
    climb = alarms(run_of(100, loss=7 + 0.05 * (np.arange(1, 19) - 8) ** 2))["divergence"]
    assert climb.step == 800 and "from 7 to 12, starting at step 800" in climb.message
    assert climb.evidence["clear_step"] > 900 and str(climb.evidence["clear_step"]) in climb.fix


def test_a_climb_past_a_uniform_guess_says_so():
    loss = 7 + 3 * np.linspace(-1, 1.4, 15) ** 2
    found = alarms(run_of(100, {"vocab_size": 32_000}, loss=loss, eval_loss=loss + 0.1))
    assert set(found) == {"divergence"}
    assert "random guessing" in found["divergence"].message


def test_harder_data_is_no_divergence_while_evaluation_improves():
    loss = noisy(1 + np.linspace(-1, 1, 200) ** 2)
    assert "divergence" in alarms(run_of(loss=loss))
    assert not alarms(run_of(loss=loss, eval_loss=Series.of([50, 100, 150, 200], [2.0, 1.8, 1.7, 1.6])))


@pytest.mark.parametrize("steps", [150, 200, 249, 1000])
def test_the_sawtooth_of_batches_grouped_by_length_is_healthy(steps):
    tooth = 1 + 0.6 * (np.arange(steps) % 50 / 50) ** 2
    assert not alarms(run_of(loss=noisy(decay(steps, 2.2, 1.2, 10) * tooth, steps)))


def test_a_plateau_after_one_record_of_learning_is_healthy():
    assert "no-learning" in judged(run_of(10, loss=with_value(noisy(1.0), 0, 1.5))).passed


@pytest.mark.parametrize(
    "run",
    [
        run_of(loss=noisy(2.0, 100, 0.1)),
        run_of(loss=Series.of(np.arange(5000, 5200), noisy(2.0))),
        run_of(loss=noisy(2.0, 180), settings={"max_steps": 5000}),
        run_of(loss=noisy(2.0), learning_rate=np.arange(200) * 1e-9),
        run_of(loss=noisy(np.log(2), 60, 0.001)),
    ],
    ids=["short", "resumed", "early in its plan", "warming up", "preference loss at ln 2"],
)
def test_a_flat_loss_that_had_no_fair_chance_is_not_judged(run):
    assert "no-learning" in judged(run).not_checked


def test_a_short_run_that_is_dead_flat_is_not_learning():
    assert "no-learning" in alarms(run_of(loss=noisy(5.5, 60, 0.003)))


def test_a_gradient_is_huge_only_in_relation_to_the_loss():
    assert "exploding-grad" in alarms(run_of(loss=learning(), grad_norm=noisy(1e6)))
    assert not alarms(run_of(loss=1e5 * learning(), grad_norm=noisy(1e6)))


def test_a_lone_burst_in_a_steady_gradient_is_reported():
    assert alarms(run_of(grad_norm=with_value(noisy(1.0, sigma=0.2), 80, 400)))["exploding-grad"].step == 81


def test_overfitting_shows_in_a_table_of_five_epochs():
    run = run_of(900, loss=[1.1, 0.8, 0.6, 0.4, 0.2], eval_loss=[1.0, 0.9, 0.95, 1.2, 1.7])
    assert alarms(run)["overfit"].step == 1800


def test_a_slight_upturn_is_no_overfitting():
    assert not alarms(run_of(900, loss=[1.1, 0.8, 0.6, 0.5, 0.4], eval_loss=[1.0, 0.9, 0.88, 0.89, 0.91]))


def test_each_evaluation_set_is_judged():
    run = run_of(loss=learning(12), eval_a_loss=learning(12), eval_b_loss=np.linspace(1, 2, 12))
    assert alarms(run)["overfit"].evidence["curve"] == "eval_b_loss"


def test_a_rate_that_is_always_zero_explains_the_flat_loss():
    assert set(alarms(run_of(loss=noisy(2.0), learning_rate=np.zeros(200)))) == {"zero-lr"}


def test_a_rate_that_only_rounds_to_zero_is_healthy():
    assert not alarms(run_of(loss=learning(), learning_rate=np.zeros(200)))


@pytest.mark.parametrize("detector", SYMPTOMS, ids=lambda detector: detector.name)
def test_a_symptom_has_its_page_and_cites_cases_that_exist(detector):
    for heading in ("What it checks", "Why it hurts", "Known false alarms", "The fix"):
        assert f"## {heading}" in detector.page
    cited = [case for suspect in ADVICE[detector.name].suspects for case in suspect.cases]
    assert [case for case in cited if not (CASES / case).is_dir()] == []


def test_a_curve_that_stands_still_without_a_gradient_is_not_learning():
    stuck = np.full(20, 0.6931)
    assert set(alarms(run_of(loss=stuck, grad_norm=np.zeros(20)))) == {"no-learning"}
    assert set(alarms(run_of(loss=np.zeros(20), reward=np.zeros(20), grad_norm=np.zeros(20)))) == {
        "no-learning"
    }
    assert not alarms(run_of(loss=stuck, grad_norm=noisy(1.0, 20)))


def test_several_spikes_in_a_short_smooth_run_do_not_excuse_each_other():
    loss = noisy(0.6, steps=45)
    loss[[8, 20, 32]] *= 3.5
    assert alarms(run_of(loss=loss))["spike"].evidence["spike_steps"] == [9, 21, 33]


def test_a_reward_that_is_always_zero_is_not_learning_whatever_the_loss_does():
    run = run_of(10, loss=1000 * 0.4 ** np.arange(13), reward=np.zeros(13), grad_norm=noisy(5.0, 13))
    assert "reward is exactly 0" in alarms(run)["no-learning"].message


@pytest.mark.parametrize(("end", "is_reported"), [(1.6, True), (0.55, False)])
def test_a_long_climb_is_reported_until_the_loss_is_back(end, is_reported):
    loss = noisy(np.interp(np.arange(120), [0, 15, 20, 60, 119], [3.0, 0.6, 0.6, 6.0, end]), 120)
    loss[-15:] = loss[-1]
    assert ("divergence" in alarms(run_of(loss=loss))) == is_reported


@pytest.mark.parametrize(("epochs", "blames_them"), [(0.1, False), (5, True)])
def test_epochs_are_blamed_for_overfitting_only_after_the_first(epochs, blames_them):
    rising = np.interp(np.arange(200), [0, 50, 199], [3, 1.5, 2.6])
    run = run_of(loss=learning(), eval_loss=rising, epoch=np.linspace(0, epochs, 200))
    assert ("too many epochs" in alarms(run)["overfit"].message) == blames_them


def test_easy_first_batches_are_no_divergence_while_the_loss_falls_fast():
    assert not alarms(run_of(loss=[0.002, 0.003, 3.1, 4.0, 1.6, 1.2, 0.4, 0.6, 0.5, 0.3]))
    assert "divergence" in alarms(run_of(loss=[0.002, 0.003, 3.1, 4.0, 3.6, 3.2, 3.4, 3.6, 3.5, 3.3]))


@pytest.mark.parametrize("dips", [[], [93, 96]])
def test_a_loss_that_came_half_way_down_diverged_unless_it_kept_visiting_its_best(dips):
    course = np.interp(
        np.arange(192), [0, 40, 80, 90, 104, 130, 170, 191], [3, 0.3, 0.3, 2.5, 2.5, 0.5, 0.6, 0.45]
    )
    found = alarms(run_of(loss=with_value(noisy(course, 192), dips, 0.3))).get("divergence")
    assert found is None if dips else "has only come down to" in found.message
