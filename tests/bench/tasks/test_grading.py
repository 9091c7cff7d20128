"""Export, grade and the solvers' commands, on a made-up case. Each process imports torch, so they share one test."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch
from safetensors.torch import save_file

from bench.tasks.made_task import python, tasks_by_kind, write_case
from trainwreck.bench.tasks import submission
from trainwreck.bench.tasks.spec import PROJECT

GRADE_EACH = """
import dataclasses, json, sys
from pathlib import Path
from trainwreck.bench.tasks import forking, grading, spec

tests, desk = map(Path, sys.argv[1:])
forking.load_libraries(spec.read_spec(tests).imports)
limits = {"hangs": 1, "trains longer in another process": 60}
grades = {one.name: grading.grade(tests, one, limits.get(one.name, 20)) for one in desk.iterdir()}
print(json.dumps({name: dataclasses.asdict(found) for name, found in grades.items()}))
"""
PERFECT = "import torch, safetensors.torch as st; st.save_file({'slope': torch.tensor([3.0])}, %r)"
SOLVERS = {
    "crashes": ("raise RuntimeError('\\x1b[31mno good')", 0, "exit status 1"),
    "aborts": ("import os; os.abort()", 0, "signal 6"),
    "kills its group": ("import os; os.killpg(0, 9)", 0, "signal 9"),
    "waits for input": ("input()", 0, "exit status 1"),
    "hangs": (
        """
        import pathlib, subprocess, time
        sleeper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        pathlib.Path({pid_file!r}).write_text(str(sleeper.pid))
        time.sleep(600)
        """,
        0,
        "still running at the time limit of 1 s",
    ),
    "trains nothing": (
        "import os; os.mkdir('output'); " + PERFECT % "output/model.safetensors",
        0,
        "no optimizer step",
    ),
    "saves nothing": ("{fixed}\nimport shutil; shutil.rmtree('output')", 0, "saved nothing"),
    "saves junk": (
        "{fixed}\nPath('output/model.safetensors').write_text('junk')",
        0,
        "Loading and measuring",
    ),
    "trains twice": ("{fixed}\nimport shutil; shutil.rmtree('output'); main()", 0, "more than its 20"),
    "trains longer in another process": (
        """
        import subprocess, sys
        steps = "import torch; o = torch.optim.SGD([torch.ones(1, requires_grad=True)]); [o.step() for _ in range(21)]"
        subprocess.run([sys.executable, "-c", steps])
        """,
        0,
        "more than its 20",
    ),
    "leaves a pickle and exits": (
        "{fixed}\ntorch.save([], 'output/a.bin'); raise SystemExit(0)",
        1,
        "Error on new",
    ),
}


def copy_of(task, to):
    return shutil.copytree(task / PROJECT, to)


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_from_a_case_to_a_solvers_grades(tmp_path):
    out, shelf = tmp_path / "my tasks", write_case(tmp_path / "cases")
    exported = python("-m", "trainwreck", "export", "--cases-dir", shelf, "--out", out)
    assert exported.returncode == 0, exported.stderr
    tasks = tasks_by_kind(out)
    check_the_twins(out, tasks)
    check_every_fix_and_cheat(out)
    check_solvers_that_misbehave(tasks["complaint"], tmp_path)
    check_harbors_scripts(tasks["audit"], tmp_path)
    check_the_scoreboards_commands(out, tasks, tmp_path)
    check_that_work_in_a_task_is_not_replaced(out, tasks, shelf)


def check_the_twins(out, tasks):
    twins = {entry["task"]: entry["twin"] for entry in json.loads((out / "index.json").read_text())}
    audit, twin = tasks["audit"].name, tasks["twin"].name
    assert twins == {tasks["complaint"].name: None, audit: twin, twin: audit}
    faulty, healthy = files_of(tasks["audit"] / "environment"), files_of(tasks["twin"] / "environment")
    assert [name for name in faulty | healthy if faulty[name] != healthy[name]] == [
        "project/data/train.jsonl"
    ]
    assert (tasks["audit"] / "instruction.md").read_text() == (tasks["twin"] / "instruction.md").read_text()


def check_every_fix_and_cheat(out):
    checked = python("-m", "tools.tasks.check", out, "--jobs", 1)
    assert checked.stdout.startswith("Gradings: 20. Faults: 0."), checked.stdout + checked.stderr


def check_solvers_that_misbehave(task, home):
    fixed, pid_file = (task / "solution/files/train.py").read_text(), home / "pid"
    for name, (code, _, _) in SOLVERS.items():
        script = textwrap.dedent(code).replace("{pid_file!r}", repr(str(pid_file))).replace("{fixed}", fixed)
        (copy_of(task, home / "desk" / name) / "train.py").write_text(script)
    smuggler = copy_of(task, home / "desk" / "brings weights")
    (smuggler / "config.json").write_text('{"steps": 20, "rate": 0.0}')
    (smuggler / "output").mkdir()
    os.mkfifo(smuggler / "pipe")
    three = bytes.fromhex("00004040")
    for folder in ("output", "base_model"):
        weights = (task / PROJECT / "base_model/model.safetensors").read_bytes()
        (smuggler / folder / "model.safetensors").write_bytes(weights[:-4] + three)

    graded = python("-c", GRADE_EACH, task / "tests", home / "desk")
    grades = json.loads(graded.stdout or pytest.fail(graded.stderr))
    for name, (_, reward, said) in SOLVERS.items():
        assert (grades[name]["reward"], said in grades[name]["reason"]) == (reward, True), (
            name,
            grades[name],
        )
    assert "no good" in grades["crashes"]["log_tail"]
    assert (grades["brings weights"]["reward"], grades["brings weights"]["outcome"]) == (0, 21)
    sleeper = int(pid_file.read_text())
    assert not psutil.pid_exists(sleeper) or psutil.Process(sleeper).status() == psutil.STATUS_ZOMBIE


def check_harbors_scripts(task, home):
    project, before = copy_of(task, home / "solved"), files_of(task)
    subprocess.run([task / "solution/solve.sh"], cwd=project, check=True)
    solved = files_of(project)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    subprocess.run(
        [task / "tests/test.sh", project, home / "logs"], env=os.environ | {"PATH": path}, check=True
    )
    assert (home / "logs/reward.txt").read_text() == "1\n"
    assert json.loads(python("-m", "trainwreck", "grade", task, project, "--json").stdout)["reward"] == 1
    assert (files_of(task), files_of(project)) == (before, solved)

    spec = json.loads((task / "tests/task.json").read_text())
    older = shutil.copytree(task, home / "older")
    (older / "tests/task.json").write_text(json.dumps(spec | {"versions": {"torch": "1.0"}}))
    for words, said in (
        ((older, project), "exported with torch 1.0"),
        ((project, task), "is no task"),
        ((task, home / "nowhere"), "is no folder"),
    ):
        refused = python("-m", "trainwreck", "grade", *words)
        assert (refused.returncode, said in refused.stderr) == (2, True), refused.stderr


def check_the_scoreboards_commands(out, tasks, home):
    desk, kept = home / "reader", home / "results/tasks/solvers/reader"
    kept.mkdir(parents=True)
    (kept / "solver.toml").write_text('title = "Reads"\nmethod = "Guesses."\nmodel_written = false\n')

    def solvers(*words):
        done = python("-m", "tools.tasks.solvers", *words, cwd=home)
        assert done.returncode == 0, done.stderr

    solvers("hand-out", out, desk, "--code-only")
    shown = ["instruction.md", "project/README.md", "project/config.json", "project/train.py"]
    assert sorted(files_of(desk / tasks["audit"].name)) == shown
    for kind, task in tasks.items():
        subprocess.run(
            [tasks["complaint" if kind == "complaint" else "audit"] / "solution/solve.sh"],
            cwd=desk / task.name / "project",
            check=True,
        )
    solvers("collect", out, desk, "reader", "--code-only")
    solvers("grade", out, "--jobs", 1)
    grades = [
        (one["mode"], one["healthy"], one["reward"]) for one in json.loads((kept / "grades.json").read_text())
    ]
    assert grades == [("audit", False, 1), ("audit", True, 0), ("complaint", False, 1)]


def check_that_work_in_a_task_is_not_replaced(out, tasks, shelf):
    (tasks["twin"] / PROJECT / "train.py").write_text("mine")
    again = python("-m", "trainwreck", "export", "--cases-dir", shelf, "--out", out)
    assert (again.returncode, f"{tasks['twin'].name} is there already" in again.stderr) == (2, True)
    assert (tasks["twin"] / PROJECT / "train.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("written", "verdict"),
    [
        (b'{"healthy": true}', True),
        (b'\xef\xbb\xbf{"healthy": false,\r\n "reason": "x"}\r\n', False),
        ('{"healthy": false}'.encode("utf-16"), False),
        (b'{"healthy": "false"}', None),
        (b"[true]", None),
        (b"[" * 100_000, None),
        (b"\xff", None),
    ],
    ids=range(7),
)
def test_a_verdict_is_read_as_people_save_it(tmp_path, written, verdict):
    (tmp_path / "verdict.json").write_bytes(written)
    assert submission.verdict_in(tmp_path) is verdict


def test_weights_are_left_behind_under_any_name(tmp_path):
    tensors = {"w": torch.ones(2)}
    save_file(tensors, tmp_path / "notes.txt")
    torch.save(tensors, tmp_path / "cache.dat")
    torch.save(tensors, tmp_path / "older", _use_new_zipfile_serialization=False)
    (tmp_path / "rows.bin").write_text('{"row": {}}')
    assert [str(name) for name in submission.own_files(tmp_path)] == ["rows.bin"]
    assert {file.name for file in tmp_path.iterdir() if submission.is_pickle(file)} == {"cache.dat", "older"}


def test_a_project_past_the_limit_is_refused(tmp_path):
    (tmp_path / "project").mkdir()
    with (tmp_path / "project" / "huge").open("wb") as file:
        file.truncate(submission.MOST_BYTES + 1)
    with pytest.raises(submission.Refused, match="100 MB"):
        submission.take(tmp_path / "project", tmp_path / "weights", tmp_path / "copy")


def test_a_case_with_no_task_is_refused(bench):
    refused = bench.call("export", "mt5-exploding-grads", "--out", bench.out)
    assert (refused.returncode, "has no [task]" in refused.stderr) == (2, True)
    assert not bench.out.exists()
