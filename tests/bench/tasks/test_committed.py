"""The committed results of the tasks."""

import json
from pathlib import Path

import pytest

from tools.tasks import tables
from tools.tasks.committed import CHECKS, SOLVERS, Graded, read_solvers
from trainwreck.bench.case import load_cases

CHECKOUT = Path(__file__).parents[3]


def test_every_task_was_checked_and_each_fix_and_cheat_earned_what_it_must():
    tasks = json.loads((CHECKOUT / CHECKS).read_text())["tasks"].values()
    assert len({task["case"] for task in tasks}) >= 40
    assert {task["case"] for task in tasks} <= {case.id for case in load_cases() if case.task}
    for task in tasks:
        assert {"true fix", "doing nothing", "training longer"} <= set(task["trials"])
        assert all(tried["reward"] == tried["earns"] for tried in task["trials"].values()), task


def test_each_grade_has_its_patch():
    solvers = read_solvers(CHECKOUT)
    assert len(solvers) >= 4
    for solver in solvers:
        patches = {file.stem for file in (CHECKOUT / SOLVERS / solver.name).glob("*.patch")}
        assert patches == {one.task for one in solver.grades}


@pytest.mark.parametrize(
    ("verdicts", "rewards", "scores"),
    [
        ((False, True), (1, 1), [[True], [True], [False], []]),
        ((False, True), (0, 1), [[True], [False], [False], []]),
        ((False, False), (1, 0), [[False], [False], [True], []]),
        ((True, True), (0, 1), [[False], [False], [False], []]),
        ((False, None), (1, 0), [[False], [False], [False], []]),
    ],
)
def test_an_audit_counts_only_with_its_twin(verdicts, rewards, scores):
    same = {"case": "c", "mode": "audit", "lies_in": "data", "revision": "", "outcome": None, "reason": ""}
    grades = [
        Graded(task=task, twin=twin, healthy=task == "b", called_healthy=verdict, reward=reward, **same)
        for task, twin, verdict, reward in zip("ab", "ba", verdicts, rewards, strict=True)
    ]
    assert [score(grades) for score in tables.SCORES.values()] == scores
    assert tables.judged_rightly(grades[:1]) == []


def test_the_interval_is_wilsons():
    assert tables.interval(8, 10) == pytest.approx((0.490, 0.943), abs=1e-3)
    assert tables.interval(0, 10) == pytest.approx((0, 0.278), abs=1e-3)
