"""What an earlier release stored still opens, whole. Never make these samples anew: add one for each new format."""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainwreck
from trainwreck.analysis.inspection import inspect_runs
from trainwreck.bench.results import read_results, results_json
from trainwreck.run.recording import read_recording
from trainwreck.run.recording.validation import KINDS

HERE = Path(__file__).parent
RECORDING = HERE / "recording-1"
STORED_KINDS = """
adapter adapter-calls attention autocast-cache batch batches-used begin best-checkpoint blind-spot call
clipping collation conditions data data-order data-shift data-stage declarations diffusion-target
dropped-rows empty-completions end entity-tags epochs evaluated-weights evaluation evaluation-answers exit
first-inputs foreign-tokenizer formatter generate generation-cache gradient-probe gradient-replay graph
half-gradient held-out-loss input-effect joined-rows kept-batch labels last-batch later-tokens layers
library-warning load loader log loss-form loss-operands loss-scale loss-terms memory merge mode
moved-buffers name nan-origin other-batch output-rows output-spread own-code-probed pairing pause place
precision-probe preference probe prompt-format random-start rank-batch reach replaced-methods sample-prints
sample-probe save schedule settings setup shrinking-maps start starting-weights state state-loaded step
target-classes tensor-prints terminator ties unscaling update vocabulary warnings-heard weight-decay
wide-gradient
"""


def test_every_stored_kind_keeps_its_name():
    """A kind is named after its class, so a class that is renamed must give the old name as `kind`."""
    assert set(STORED_KINDS.split()) <= KINDS.keys()


def test_recording_format_1():
    (run,) = read_recording(RECORDING)
    assert not run.blind_spots
    assert [(rank.rank, rank.ending.how, len(rank.samples)) for rank in run.ranks] == [
        (0, "finished", 4),
        (1, "finished", 4),
    ]
    assert run.curve("loss").values == pytest.approx(run.logged["loss"].values)
    first = run.batches.samples(1)[0]
    assert (first.row, first.rank, first.supervised_tokens) == (6, 0, 9)
    assert first.text == "candle kiln bridge harbour bridge meadow lantern meadow.</s>"

    diagnosis = trainwreck.diagnose(RECORDING)
    assert [(f.detector, f.evidence["rows"]) for f in diagnosis.findings] == [
        ("no-supervised-tokens", [2, 5])
    ]
    assert {"gradient-mismatch", "replica-drift", "labels-misaligned", "future-leak"} <= set(diagnosis.passed)
    assert not run.damaged


def test_recording_format_2():
    (run,) = read_recording(HERE / "recording-2")
    assert not run.blind_spots and not run.damaged
    assert (run.last_step, run.ranks[0].ending.how, len(run.ranks[0].samples)) == (10, "finished", 160)
    assert run.batches.samples(1)[0].answers.keys() == {"label", "prediction"}

    diagnosis = trainwreck.diagnose(HERE / "recording-2")
    (finding,) = diagnosis.findings
    assert (finding.detector, finding.location.file) == ("not-frozen", "tests/unseen/parts.py")
    assert {"gradient-mismatch", "loss-broadcast", "samples-mixed"} <= set(diagnosis.passed)


def test_recording_format_3():
    (run,) = read_recording(HERE / "recording-3")
    assert not run.blind_spots and not run.damaged
    diagnosis = trainwreck.diagnose(HERE / "recording-3")
    assert [one.detector for one in diagnosis.findings] == ["no-supervised-tokens", "nonfinite"]
    assert {"gradient-mismatch", "future-leak", "labels-misaligned", "no-gradient"} <= set(diagnosis.passed)
    tables = trainwreck.load(HERE / "recording-3")
    assert tables.sql("SELECT rows_in, rows_out FROM stages WHERE stage = 'filter'") == [
        {"rows_in": 12, "rows_out": 10}
    ]
    assert [one["phase"] for one in tables.batches] == ["train", "train", "eval"]


def test_recordings_of_format_2_keep_their_alarms(tmp_path):
    """The events of 36 faults, with the alarms that they gave when they were recorded."""
    with tarfile.open(HERE / "recordings-2-faults.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folders = sorted(tmp_path.iterdir())
    assert len(folders) == 36
    for folder in folders:
        assert not any(run.damaged for run in read_recording(folder)), folder.name
        now = {
            one.detector: [one.severity, one.step]
            for one in trainwreck.diagnose(folder, all_jobs=True).findings
        }
        assert json.loads((folder / "alarms.json").read_bytes()).items() <= now.items(), folder.name


def test_released_recordings_keep_their_findings(released_cases):
    def gist(finding):
        return [finding[key] for key in ("detector", "severity", "step", "rank")]

    for folder in released_cases:
        released = json.loads((folder / "diagnosis.json").read_bytes())
        now = trainwreck.diagnose(folder).to_dict()
        assert not any(run.damaged for run in read_recording(folder)), folder.name
        assert now["verdict"] == released["verdict"] == "findings", folder.name
        for old in released["findings"]:
            (new,) = [finding for finding in now["findings"] if gist(finding) == gist(old)]
            # Suspects that the recording rules out are no longer offered.
            suspects = old["evidence"].pop("likely_causes", [])
            added = [one["cases"] for one in new["evidence"].get("likely_causes", []) if one not in suspects]
            assert added in ([], [["neox-fp16-gradients-underflow"]])  # which that release did not know
            assert holds(new["evidence"], old["evidence"]), folder.name


def test_results_format_1():
    stored = HERE / "results-1.json"
    assert holds(json.loads(results_json(read_results(stored))), json.loads(stored.read_bytes()))


def holds(new, old):
    """Later releases may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_a_later_format_is_refused_by_name(tmp_path):
    (tmp_path / "1-rank0-a.events.jsonl").write_text('{"event":"process","format":99}\n')
    with pytest.raises(trainwreck.InputError, match="format 99"):
        trainwreck.diagnose(tmp_path)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=False), st.sampled_from(["cut", "byte", "line"]))
def test_a_damaged_recording_is_read_as_far_as_it_goes(random, damage):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(RECORDING, Path(scratch, "copy")))
        path = random.choice(sorted(folder.glob("*.events.jsonl")) * 4 + sorted(folder.rglob("*.json*")))
        content = path.read_bytes()
        at = random.randrange(40, len(content))
        if damage == "line":
            lines = content.splitlines(keepends=True)
            del lines[random.randrange(len(lines))]
            path.write_bytes(b"".join(lines))
        else:
            rest = b"" if damage == "cut" else bytes([random.choice(b'x1-"\0\xff')]) + content[at + 1 :]
            path.write_bytes(content[:at] + rest)
        diagnosis = trainwreck.diagnose(folder)
        json.dumps(diagnosis.to_dict(), allow_nan=False)
        assert diagnosis.runs[0].last_step >= 4
        assert inspect_runs(read_recording(folder)).samples
