"""The user's script that is derived from a case."""

import ast
import json
import re

import pytest

from bench.tasks.made_task import SCRIPT, write_case
from trainwreck.bench.case import load_cases
from trainwreck.bench.tasks.one_arm import OneArm
from trainwreck.bench.tasks.script import user_files
from trainwreck.errors import InputError

WITH_A_TASK = [case for case in load_cases() if case.task]


@pytest.mark.parametrize(
    ("written", "derived"),
    [
        ("x = 1 if args.arm == 'a' else 2", "x = 1"),
        ("x = 1 if args.arm not in ('a', 'b') else 2", "x = 2"),
        ("if args.arm == 'b':\n    f()\nelif not args.model:\n    g()\nelse:\n    h()", "g()"),
        ("if args.arm == 'a' and late:\n    f()", "if late:\n    f()"),
        ("if args.arm == 'b' and late:\n    f()", ""),
        ("load(args.model or 'base_model', cpu=args.device == 'cpu')", "load('base_model', cpu=True)"),
        ("f(**({'x': 1} if args.arm == 'a' else {}), **({'y': 1} if args.arm == 'b' else {}))", "f(x=1)"),
        ("f(-100, not x, other.arm, **more)", "f(-100, not x, other.arm, **more)"),
    ],
)
def test_only_the_arms_own_branch_is_left(written, derived):
    tree = OneArm("args", {"arm": "a", "model": None, "device": "cpu"}).visit(ast.parse(written))
    assert ast.unparse(tree) == derived


def test_the_script_holds_nothing_of_the_fix_the_data_or_the_measure(tmp_path):
    [case] = load_cases(root=write_case(tmp_path))
    broken, fixed = user_files(case, "broken"), user_files(case, "fixed")
    assert not re.search("MISSING|999|cure|made-up|measure|write_|trainwreck|#", broken["train.py"])
    assert json.loads(broken["config.json"]) == {"steps": 20, "rate": 0.5}
    assert "MISSING = -999" in fixed["train.py"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("    x, y = ", "    write_rows('a', [])\n    x, y = ", "Undefined name `write_rows`"),
        ("    x, y = ", "    print(args.out)\n    x, y = ", "Undefined name `args`"),
        ("    x, y = ", "    is_cured = args.arm == 'fixed'\n    x, y = ", "`is_cured`"),
        ("def measure", "def score", "needs the functions"),
        ("def measure", "def def", "line"),
    ],
)
def test_a_script_that_cannot_stand_alone_is_refused(tmp_path, old, new, said):
    [case] = load_cases(root=write_case(tmp_path, SCRIPT.replace(old, new)))
    with pytest.raises(InputError, match=said):
        user_files(case, "broken")


@pytest.mark.parametrize("case", WITH_A_TASK, ids=lambda case: case.id)
def test_a_shipped_task_names_nothing_of_ours_and_its_twin_has_the_same_code(case):
    files = user_files(case, "broken")
    seen = " ".join([*files.values(), case.task.goal, case.task.complaint])
    assert not re.search(rf"trainwreck|\b(broken|fixed|arm|twin|healthy|{case.id})\b", seen, re.IGNORECASE)
    assert case.task.twin or case.declared.lies_in == "script"
    if case.task.twin:
        assert user_files(case, case.task.twin) == files


def test_enough_cases_export():
    assert len(WITH_A_TASK) >= 40
    assert sum(bool(case.task.twin) for case in WITH_A_TASK) >= 24
