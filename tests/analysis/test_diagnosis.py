import json
import subprocess
import sys

import numpy as np
import pytest

import trainwreck
from report.made_runs import falling_loss, series
from trainwreck.analysis.diagnosis import diagnose_runs
from trainwreck.detectors import DETECTORS
from trainwreck.report.diagnosis_text import diagnosis_text
from trainwreck.run.model import LabelledRun, Run

HEALTHY = falling_loss(200)
BROKEN = np.where(np.arange(200) < 150, HEALTHY, np.nan)


def logged(loss, label="log"):
    return LabelledRun(label, Run({"loss": series(loss)}))


def write_log(folder, loss):
    history = [{"step": step, "loss": value} for step, value in enumerate(loss.tolist(), start=1)]
    path = folder / "trainer_state.json"
    path.write_text(json.dumps({"log_history": history}))
    return path


def command(*arguments, python=(), **options):
    line = [sys.executable, *python, "-m", "trainwreck", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, **options)


def test_each_run_has_its_verdict_and_a_detector_that_fired_once_has_not_passed():
    diagnosis = diagnose_runs([logged(HEALTHY), logged(BROKEN), logged(HEALTHY[:0])])
    assert [run.verdict for run in diagnosis.runs] == ["clean", "findings", "undecided"]
    assert [(found.detector, found.run) for found in diagnosis.findings] == [("nonfinite", 1)]
    assert "spike" in diagnosis.passed
    assert "nonfinite" not in diagnosis.passed
    assert [entry.run for entry in diagnosis.not_checked if entry.detector == "spike"] == [2]


def test_a_recording_without_training_is_undecided():
    diagnosis = diagnose_runs([])
    assert (diagnosis.verdict, diagnosis.exit_status) == ("undecided", 3)
    assert "no training run" in diagnosis.not_checked[0].reason
    assert len(diagnosis_text(diagnosis).splitlines()) <= 5


def test_an_ignored_detector_is_listed_as_not_checked():
    diagnosis = diagnose_runs([logged(BROKEN)], ignore=["nonfinite"])
    assert diagnosis.verdict == "clean"
    assert "nonfinite" in {entry.detector for entry in diagnosis.not_checked}
    with pytest.raises(trainwreck.InputError, match="no detector is named 'nan'"):
        diagnose_runs([logged(BROKEN)], ignore=["nan"])


def test_the_report_names_runs_inertly():
    text = diagnosis_text(diagnose_runs([logged(HEALTHY), logged(BROKEN, "lr\x1b[2J")]))
    assert r"findings   run 1: lr\x1b[2J (200 steps)" in text
    assert "\x1b" not in text


def test_the_causes_that_a_log_cannot_show_take_one_line():
    diagnosis = diagnose_runs([logged(HEALTHY)])
    causes = {d.name for d in DETECTORS if d.kind == "cause"} & {e.detector for e in diagnosis.not_checked}
    assert f"{len(causes)} causes: a log cannot show them" in diagnosis_text(diagnosis)
    assert not any(name in diagnosis_text(diagnosis) for name in causes)


@pytest.mark.parametrize(
    ("loss", "verdict", "status"),
    [(HEALTHY, "clean", 0), (BROKEN, "findings", 1), (HEALTHY[:1], "undecided", 3)],
)
def test_the_command_and_the_function_agree(loss, verdict, status, tmp_path):
    log = write_log(tmp_path, loss)
    result = command("diagnose", log, "--json", "--html", tmp_path / "new" / "page.html")
    document = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (document["verdict"], result.returncode) == (verdict, status)
    assert document == trainwreck.diagnose(log).to_dict()
    assert repr(trainwreck.diagnose(log)).splitlines()[-1].startswith(f"{verdict}: ")
    assert verdict in (tmp_path / "new" / "page.html").read_text(encoding="utf-8")


def test_a_log_is_judged_without_the_heavy_imports(tmp_path):
    result = command(
        "diagnose", "-", python=["-X", "importtime"], input=write_log(tmp_path, BROKEN).read_text()
    )
    assert result.stdout.startswith("error  nonfinite")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"jinja2", "torch"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["diagnose", "trainer_state.json", "--html", "trainer_state.json"], "would write over"),
        (["diagnose", "trainer_state.json", "--html", "."], "cannot write to"),
        (["diagnose"], "trainwreck watch"),
        (["inspect"], "trainwreck watch"),
        (["inspect", "trainer_state.json"], "not a recording"),
    ],
)
def test_bad_usage_exits_with_2_and_the_cause(arguments, cause, tmp_path):
    before = write_log(tmp_path, HEALTHY).read_text()
    result = command(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert (tmp_path / "trainer_state.json").read_text() == before
