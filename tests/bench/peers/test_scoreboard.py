"""`trainwreck peers` and `trainwreck score`, with tools that come from other packages."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trainwreck.bench.results import read_results

EXAMPLE = Path(__file__).parents[3] / "examples" / "flat-loss"
WRITES_A_LOG = """
losses = [{"step": step, "loss": 2.0 if arm == "broken" else 1 / step} for step in range(1, 13)]
Path(args.out, "log.json").write_text(json.dumps({"log_history": losses}))
"""
MADE_TOOLS = """
import os
from trainwreck.peers import Message, Tool

class Crashes(Tool):
    def attach(self, run):
        raise RuntimeError("a fault of its own")

class Declines(Tool):
    def attach(self, run):
        run.cannot("no Trainer here")

class Meddles(Tool):
    def attach(self, run):
        os.environ["MEDDLED"] = "1"
        run.say("always", "<script>alert(1)</script>")

class Misreads(Tool):
    def read_log(self, path):
        raise ValueError("not my format")

class Peeks(Tool):
    def read_log(self, path):
        return [Message("arm")] if "broken" in f"{path} {path.read_text()}" else []

class Nags(Tool):
    def read_log(self, path):
        return [Message("no-gradient"), *[Message("outlier-samples")] * ("2.0" in path.read_text())]

    def cause(self, message):
        return message.kind

class Absent(Tool):
    package = "no-such-package"
"""


def with_path(folder, *arguments):
    command = [sys.executable, "-m", "trainwreck", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(folder)}
    )


def test_an_installed_example_is_scored_on_kept_logs_with_no_training(bench):
    site, source = bench.home / "site", shutil.copytree(EXAMPLE, bench.home / "example")
    install = ["install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    assert len((EXAMPLE / "flat_loss.py").read_text().splitlines()) <= 30
    bench.add("flat", WRITES_A_LOG)
    bench.add("unlogged")
    bench.add_control("calm", WRITES_A_LOG)
    assert bench.run().returncode == 0
    bench.take_starts()
    moved = bench.out.rename(bench.home / "elsewhere")

    ended = with_path(site, "score", moved, "--tool", "flat-loss")
    assert ended.returncode == 0, ended.stderr
    assert bench.take_starts() == []
    results = read_results(moved)
    flat, unlogged = (case.tools["flat-loss"] for case in results.cases)
    assert (flat.caught, flat.cause_named, flat.delay) == (True, False, 5)
    assert (unlogged.status, unlogged.caught) == ("not-applicable", None)
    totals = results.tools["flat-loss"]
    assert (totals.cases, totals.caught, totals.clean_runs, totals.false_alarms) == (1, 1, 2, 0)
    assert results.environment.versions["flat-loss"] == "1.0"
    assert "The loss is still 2." in (moved / "index.html").read_text()


OWN_TOOL = """
from trainwreck.peers import Message, Tool

class Own(Tool):
    def {method}
"""


def test_a_tool_is_scored_from_its_file_with_no_packaging(bench):
    reads = "read_log(self, state): return [Message('high')] * ('2.0' in state.read_text())"
    (bench.home / "reads.py").write_text(OWN_TOOL.format(method=reads), encoding="utf-8-sig")
    (bench.home / "live.py").write_text(OWN_TOOL.format(method="attach(self, run): run.say('always', '')"))
    bench.add("made", WRITES_A_LOG)
    places = ["--cases-dir", bench.root, "--out", bench.out]
    assert with_path("", "peers", *places, "--tool", bench.home / "live.py").returncode == 0
    assert with_path("", "score", bench.out, "--tool", bench.home / "reads.py").returncode == 0
    scores = read_results(bench.out).cases[0].tools
    assert (scores["reads"].caught, scores["reads"].false_alarms) == (True, 0)
    assert (scores["live"].caught, scores["live"].false_alarms) == (False, 1)


@pytest.mark.parametrize(
    ("name", "source", "said"),
    [
        ("empty", "", "must define one subclass"),
        ("faulty", "def f(:", "SyntaxError"),
        ("idle", OWN_TOOL.format(method="read_logs(self): ..."), "override one of read_log"),
        ("losslint", "", "is taken"),
    ],
)
def test_a_file_that_holds_no_usable_tool_is_refused(bench, name, source, said):
    (bench.home / f"{name}.py").write_text(source)
    ended = bench.call("peers", "--tool", f"{name}.py")
    assert ended.returncode == 2 and said in ended.stderr


def test_could_not_run_is_kept_apart_from_missed(bench):
    names = ["Crashes", "Declines", "Meddles", "Misreads", "Peeks", "Nags"]
    (bench.home / "made_tools.py").write_text(MADE_TOOLS)
    (about := bench.home / "made-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: made\nVersion: 1\n")
    entries = [f"{name} = made_tools:{name}" for name in (*names, "Absent", "Missing")]
    (about / "entry_points.txt").write_text("\n".join(["[trainwreck.tools]", *entries]))
    bench.add("made", WRITES_A_LOG + "outcome += 0.1 * ('MEDDLED' in os.environ)")
    peers = ["peers", "--cases-dir", bench.root, "--out", bench.out]

    ended = with_path(bench.home, *peers, *(f"--tool={name}" for name in names))
    assert ended.returncode == 0, ended.stderr
    results = read_results(bench.out)
    crashes, declines, meddles, misreads, peeks, nags = (results.cases[0].tools[name] for name in names)
    assert (crashes.status, crashes.caught) == ("error", None) and "a fault of its own" in crashes.reason
    assert (declines.status, declines.reason) == ("not-applicable", "no Trainer here")
    assert (misreads.status, misreads.reason) == ("error", "ValueError: not my format")
    assert (meddles.caught, meddles.false_alarms, meddles.changed_run) == (False, 1, True)
    assert (peeks.status, peeks.caught) == ("ran", False)
    assert (nags.caught, nags.cause_named, nags.false_alarms) == (True, True, 1)
    assert results.cases[0].tools["trainwreck"].changed_run is False
    assert [results.tools[name].cases for name in names] == [0, 0, 1, 0, 1, 1]
    assert "<script" not in (bench.out / "index.html").read_text()

    bench.take_starts()
    assert with_path(bench.home, *peers, "--tool=Meddles", "--resume").returncode == 0
    assert bench.take_starts() == []
    assert "no-such-package, which is not" in with_path(bench.home, *peers, "--tool=Absent").stderr
    assert "cannot load the tool Missing" in with_path(bench.home, *peers, "--tool=Missing").stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["peers", "--tool", "losslnt"], "Did you mean losslint?"),
        (["peers", "double-bos", "--costly", "mistral-spike"], "not among the cases"),
        (["score", "nowhere"], "cannot read"),
        (["score", "out", "--tool", "detect_anomaly"], "attaches to a live run"),
    ],
)
def test_bad_usage_is_refused_by_name(bench, arguments, said):
    if "out" in arguments:
        bench.add("made")
        bench.run()
    ended = bench.call(*arguments)
    assert ended.returncode == 2 and said in ended.stderr
