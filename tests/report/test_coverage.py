"""Each check ends as a finding, passed, not applicable or could not see, and the report says which."""

import math
from dataclasses import replace

import numpy as np
import pytest

import trainwreck
from report.made_runs import falling_loss, finding, recorded_run
from trainwreck.analysis.diagnosis import diagnose_runs, finding_json, read_runs
from trainwreck.bench.our_tool import opinion_of
from trainwreck.detectors import DETECTORS
from trainwreck.detectors.base import Detector, Location, Undeclared
from trainwreck.detectors.judge import STRICT, judge
from trainwreck.report.findings import finding_text
from trainwreck.report.page.document import render_page
from trainwreck.run import format
from trainwreck.run.measurements.data import Labels
from trainwreck.run.model import LabelledRun, Series
from trainwreck.run.recording import read_recording
from trainwreck.run.records.progress import Begin, BlindSpot, End, RunName, Step
from trainwreck.run.records.settings import Settings

HEALTHY = falling_loss(200).tolist()
RISING = np.linspace(1, 5, 200).tolist()
UNFOLLOWED = BlindSpot(part="steps", why="30 backward passes and no optimizer step were seen")


def steps(losses):
    return [Step(step=n, loss=loss, grad_norm=1.0, learning_rate=1e-3) for n, loss in enumerate(losses, 1)]


def written(folder, *runs):
    records = [{"event": "process", "format": format.VERSION}]
    for number, events in enumerate(runs):
        begin, end = Begin(rank=0, world_size=1, job="a", time=number), End(how="finished", exception=None)
        records += [format.to_record(event, number) for event in (begin, *events, end)]
    (folder / "1-rank0-a.events.jsonl").write_bytes(b"".join(map(format.to_line, records)))
    return folder


def unseen(diagnosis):
    return {entry.detector: entry for entry in diagnosis.not_checked if entry.applicable}


def test_the_report_lists_what_was_unseen_and_counts_the_rest(tmp_path):
    diagnosis = trainwreck.diagnose(written(tmp_path, steps(HEALTHY)))
    absent = [entry.detector for entry in diagnosis.not_checked if not entry.applicable]
    assert diagnosis.verdict == "clean"
    assert {"adapter-frozen", "replica-drift"} <= set(absent)
    assert all(entry.remedy for entry in unseen(diagnosis).values())
    assert len(absent) + len(unseen(diagnosis)) + len(diagnosis.passed) == len(DETECTORS)
    for shown in (str(diagnosis), render_page(diagnosis, read_recording(tmp_path), "run")):
        assert f"{len(diagnosis.passed)} checks passed, and {len(absent)} do not apply" in shown
        assert "gradient-mismatch" in shown
        assert unseen(diagnosis)["gradient-mismatch"].remedy in shown
    assert not any(name in str(diagnosis) for name in ("adapter-frozen", "zero-lr"))


@pytest.mark.parametrize("seen", [[], steps(HEALTHY)], ids=["no step", "some steps"])
def test_a_run_that_was_not_followed_is_listed_and_nothing_is_clean(seen, tmp_path):
    diagnosis = trainwreck.diagnose(written(tmp_path, steps(HEALTHY), [*seen, UNFOLLOWED]))
    assert [run.verdict for run in diagnosis.runs] == ["clean", "undecided"]
    assert (diagnosis.verdict, diagnosis.exit_status) == ("undecided", 3)
    assert unseen(diagnosis)["nonfinite"].run == 1
    assert str(diagnosis).count(UNFOLLOWED.why) == 1


def test_a_run_that_only_logged_a_summary_is_given_no_remedies(tmp_path):
    (run,) = read_recording(written(tmp_path, steps(HEALTHY)))
    summary = {"train_runtime": Series.of([200], [0.1])}
    judgement = judge(replace(run, curves=summary, ranks=(replace(run.ranks[0], curves={}),)))
    assert {"nonfinite", "nan-origin", "no-gradient"} <= judgement.not_applicable
    assert not judgement.remedies


def test_a_run_is_called_by_its_name_which_no_detector_gets(tmp_path):
    named, unnamed = read_runs(
        written(tmp_path, [RunName(name="Generator"), *steps(HEALTHY)], steps(HEALTHY))
    )
    assert (named.label, unnamed.label) == ("Generator", "run 1")
    assert "Generator" not in repr(named.run)


def test_an_adversarial_loss_may_rise_but_must_be_finite(tmp_path):
    adversarial = Settings(values={"adversarial": True})
    runs = steps(RISING), [adversarial, *steps(RISING)], [adversarial, *steps([*RISING, math.nan])]
    diagnosis = trainwreck.diagnose(written(tmp_path, *runs))
    assert [(one.detector, one.run) for one in diagnosis.findings] == [("divergence", 0), ("nonfinite", 2)]
    absent = {entry.detector for entry in diagnosis.not_checked if entry.run == 1 and not entry.applicable}
    assert {"divergence", "no-learning", "spike", "overfit", "exploding-grad"} <= absent


@pytest.mark.parametrize("spots", [[], [BlindSpot(part="nan-origin", why="it failed", failed=True)]])
def test_a_nan_that_was_not_traced_clears_no_suspect(spots, tmp_path, monkeypatch):
    monkeypatch.delenv(STRICT, raising=False)
    diagnosis = trainwreck.diagnose(written(tmp_path, [*steps([*HEALTHY, math.nan]), *spots]))
    assert {"nan-origin", "fp16-overflow"} <= unseen(diagnosis).keys()
    assert [one.detector for one in diagnosis.findings] == ["nonfinite"]


def test_a_fault_in_the_recorder_is_told_and_fails_the_benchmark(tmp_path, monkeypatch):
    written(tmp_path, [*steps(HEALTHY), BlindSpot(part="gradients", why="it failed", failed=True)])
    monkeypatch.setenv(STRICT, "1")
    with pytest.raises(RuntimeError, match="gradients"):
        trainwreck.diagnose(tmp_path)
    monkeypatch.delenv(STRICT)
    diagnosis = trainwreck.diagnose(tmp_path)
    assert diagnosis.verdict == "undecided"
    assert "exploding-grad" in unseen(diagnosis)
    assert "Bug in trainwreck: Recording gradients: it failed." in str(diagnosis)
    with pytest.raises(RuntimeError, match="gradients"):
        opinion_of(read_recording(tmp_path), None)


@pytest.mark.parametrize("read", [lambda run: run.events_of(Labels), lambda run: run.settings.get("beta")])
def test_a_detector_that_reads_what_it_did_not_declare_is_at_fault(read, tmp_path, monkeypatch):
    (run,) = read_recording(written(tmp_path, steps(HEALTHY)))
    detectors = [Detector("careless", read, ""), *DETECTORS]
    monkeypatch.setenv(STRICT, "1")
    with pytest.raises(Undeclared):
        judge(run, detectors=detectors)
    monkeypatch.delenv(STRICT)
    judgement = judge(run, detectors=detectors)
    assert (judgement.verdict, len(judgement.faults)) == ("undecided", 1)
    assert "nonfinite" in judgement.passed
    with pytest.raises(RuntimeError, match="careless"):
        opinion_of([run], None, detectors)


def test_one_damaged_step_of_many_hides_no_finding_and_clears_nothing(tmp_path):
    (file,) = written(tmp_path, steps(RISING)).iterdir()
    file.write_bytes(file.read_bytes().replace(b'"step":7,"loss":1', b'"step":7,"loss":9'))
    diagnosis = trainwreck.diagnose(tmp_path)
    assert [one.detector for one in diagnosis.findings] == ["divergence"]
    assert "spike" in unseen(diagnosis)


def test_a_kind_of_event_from_a_later_release_is_passed_over(tmp_path):
    (file,) = written(tmp_path, steps(HEALTHY)).iterdir()
    file.write_bytes(file.read_bytes() + format.to_line({"event": "later", "run": 0, "loss": 1}))
    assert trainwreck.diagnose(tmp_path).verdict == "clean"


def test_a_finding_shows_its_line_and_its_setting():
    plain = finding()
    placed = replace(plain, location=Location("<train>.py", 41), setting="pad_token")
    assert (finding_json(plain)["location"], finding_json(plain)["setting"]) == (None, None)
    assert finding_json(placed)["location"] == {"file": "<train>.py", "line": 41}
    assert "  At: <train>.py:41\n  Setting: pad_token\n  Fix:" in finding_text(placed)
    page = render_page(
        replace(diagnose_runs([LabelledRun("", run := recorded_run())]), findings=[placed]), [run], "run"
    )
    assert "At: &lt;train&gt;.py:41" in page
    assert "Setting: pad_token" in page
