"""With its text taken out, a stored recording crashes no detector, and each says what it said before."""

import tarfile
from pathlib import Path

import pytest

from trainwreck.analysis.diagnosis import read_runs
from trainwreck.detectors.judge import STRICT, judge
from trainwreck.run.redaction import without_text

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with tarfile.open(HERE / "recordings-2-faults.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return sorted(folder.iterdir())


def outcome(run):
    """`library-warning` judges by a warning's words, so --no-text takes its finding from the whole run."""
    findings = [one for one in judge(run).findings if one.detector != "library-warning"]
    return [(one.detector, one.severity, one.step) for one in findings]


def test_the_findings_are_the_same_without_text(faults, released_cases, monkeypatch):
    monkeypatch.setenv(STRICT, "1")
    samples = [HERE / f"recording-{number}" for number in (1, 2, 3)]
    for folder in (*samples, *faults, *released_cases):
        for labelled in read_runs(folder):
            assert outcome(without_text(labelled).run) == outcome(labelled.run), folder.name


def test_an_evaluations_empty_batch_keeps_its_rows_and_its_length():
    run = without_text(read_runs(HERE / "recording-3")[0]).run
    (finding,) = (one for one in judge(run).findings if one.detector == "no-supervised-tokens")
    assert finding.evidence["rows"] == [0, 1]
    assert finding.fix.startswith("Its 9 labels are all -100.")
