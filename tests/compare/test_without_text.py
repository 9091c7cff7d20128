"""`compare --no-text` gives the same answer, without tokens, labels or the names of folders."""

import json
from dataclasses import replace

import pytest

from recorder import tiny
from report.commands import run_command
from trainwreck.compare.comparison import compare_runs
from trainwreck.detectors.judge import STRICT
from trainwreck.run.recording import read_recording
from watching import record


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    for name, start in (("canary-old", "QQQQ"), ("canary-new", "ZZZZ")):
        rows = [f"{start} {row}" for row in tiny.texts(16)]
        record(lambda rows=rows: tiny.loop(tiny.causal(), tiny.loader(rows, shuffle=False)), home / name)
    return home / "canary-old", home / "canary-new"


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_no_form_holds_text(folders, form, tmp_path):
    def shown(*more):
        ended = run_command("compare", *folders, "--html", page := tmp_path / "canary.html", *form, *more)
        assert ended.status == 1
        return ended.out, ended.out + ended.err + page.read_text(encoding="utf-8")

    (whole, all_of_whole), (bare, all_of_bare) = shown(), shown("--no-text")
    for private in ("QQ", "ZZ", "canary"):
        assert private in all_of_whole
        assert private not in all_of_bare
    assert "samples have other tokens" in bare
    if form:
        first, other = (json.loads(out)["first"] | {"message": ""} for out in (whole, bare))
        assert first == other


def test_a_failure_of_the_recorder_is_not_quoted(folders, monkeypatch):
    monkeypatch.delenv(STRICT)
    (run,) = read_recording(folders[0])
    failure = {"batches": "it failed (OSError('/home/canary'))"}
    failed = replace(run, blind_spots=failure, failed_parts=frozenset(failure))
    whole, bare = (" ".join(compare_runs([run], [failed], text)[0].notes) for text in (True, False))
    assert "canary" in whole and "canary" not in bare
    assert "Not all of the new run could be compared" in bare
