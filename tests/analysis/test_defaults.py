"""`[tool.trainwreck]` in pyproject.toml."""

import json
import math
from pathlib import Path

import pytest

import trainwreck
from recorder import tiny
from report.commands import run_command
from trainwreck.analysis.defaults import NO_CONFIG, Defaults, read_defaults
from trainwreck.bench.peers.adapters.our_log_reader import OurLogReader
from trainwreck.recorder.process.options import Options
from trainwreck.sandbox import run as trial
from trainwreck.watching import command


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes the table, and works in a folder below it that has a log with a NaN."""
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    history = [
        {"step": step, "loss": 3 / step if step < 20 else math.nan, "ce": 2 / step} for step in range(1, 21)
    ]
    Path("state.json").write_text(json.dumps({"log_history": history}))
    Path("pyproject.toml").write_text('[project]\ndependencies = ["trainwreck"]\n')  # with no table
    Path("train.py").touch()
    return lambda table, **how: (tmp_path / "pyproject.toml").write_text(
        f"[tool.trainwreck]\n{table}\n", **how
    )


def test_an_ignored_detector_is_named_as_ignored_and_flags_add_to_it(project):
    assert run_command("diagnose", "state.json").status == 1
    project('ignore = ["nonfinite", "eos-never-trained"]', encoding="utf-8-sig", newline="\r\n")
    ended = run_command("diagnose", "state.json", "--ignore", "spike")
    assert ended.status == 0
    assert "nonfinite, eos-never-trained: It is ignored by [tool.trainwreck] in pyproject.toml." in ended.out
    assert "spike: It was ignored on request." in ended.out
    diagnosis = trainwreck.diagnose("state.json")
    assert "nonfinite" not in diagnosis.passed
    assert "nonfinite" in [entry.detector for entry in diagnosis.not_checked if entry.is_ignored]


def test_the_benchmark_and_an_isolated_command_do_not_read_it(project, monkeypatch):
    project('ignore = ["nonfinite"]')
    assert "nonfinite" in str(OurLogReader().read_log(Path("state.json")))
    monkeypatch.setenv(NO_CONFIG, "1")
    assert run_command("diagnose", "state.json").status == 1


def test_flags_come_before_it(project):
    project('loss = "ce"\ntext = false')
    assert trainwreck.diagnose("state.json").verdict == "clean"
    assert run_command("diagnose", "state.json", "--loss", "loss").status == 1
    assert "state.json" not in run_command("diagnose", "state.json", "--json").out
    assert "state.json" in run_command("diagnose", "state.json", "--json", "--text").out


def test_watch_and_check_take_their_defaults_from_it(project, monkeypatch):
    project('out = "rec"\ntext = false\nkeep_mb = 5\nstop-on-error = true\nsteps = 4\nignore = ["spike"]')
    calls = []
    monkeypatch.setattr(command, "watch_command", lambda *given: calls.append(given[1:]) or 0)
    assert "ignoring spike" in run_command("watch", "train.py").err
    run_command("watch", "--text", "--no-stop-on-error", "--keep-mb", "0", "--ignore", "overfit", "train.py")
    assert calls == [
        (Options("../rec", False, None, 5), True, ["spike"], None),
        (Options("../rec", True, None, 0), False, ["overfit", "spike"], "train.py"),
    ]

    def refuse(words, steps, timeout, *, text, **_):
        raise trainwreck.InputError(f"{steps} {timeout} {text}")

    monkeypatch.setattr(trial, "run_trial", refuse)
    assert "4 9 False" in run_command("check", "--timeout", "9", "train.py").err


def test_python_records_where_diagnose_and_inspect_look(project, tmp_path):
    project('out = "rec"\ntext = false')
    with trainwreck.watch() as recording:
        tiny.loop()
    assert recording.path.resolve() == tmp_path / "rec"
    assert json.loads(run_command("diagnose", "--json").out)["runs"][0]["last_step"] == 10
    assert json.loads(run_command("inspect", "--json").out)["samples"][0]["text"] is None


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("ignored = []", "there is no key 'ignored'. The keys are: ignore,"),
        ('ignore = ["overfitt"]', "no detector is named 'overfitt'"),
        ('ignore = "overfit"', "ignore takes a list"),
        ('text = "no"', "text takes true or false, not 'no'"),
        ("steps = true", "steps takes a whole number"),
        ("keep-mb = nan", "keep-mb takes a number"),
        ("[tool.trainwreck.watch]", "there is no key 'watch'"),
        ("ignore = [", "is not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_file(project, table, cause):
    project(table)
    ended = run_command("diagnose", "state.json")
    assert ended.status == 2
    assert cause in ended.err
    assert "../pyproject.toml" in ended.err


def test_a_broken_file_that_does_not_mention_us_is_passed_over(project):
    Path("pyproject.toml").write_text("[project\n")
    assert read_defaults() == Defaults()
