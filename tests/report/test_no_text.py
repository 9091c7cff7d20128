"""`diagnose --no-text`: canaries in every private place, and none in any form of the report."""

import json
import runpy
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pytest

import trainwreck
from recorder import tiny
from report.commands import run_command
from report.made_runs import recorded_run
from trainwreck.analysis.postable import diagnose_without_text
from trainwreck.run.model import Alarm, LabelledRun
from trainwreck.run.records.base import Event, Private, Public, SourceFile
from trainwreck.run.redaction import HIDDEN, LEFT_OUT, without_text
from watching import record

CANARY = "canary"
SCRIPT = """
import torch
from recorder import tiny

def train():
    rows = tiny.texts(400, shortest=14)
    rows[300] = "CANARY#7 Zq9 XK7 CANARY VW$#@ 0x1F3A QPZ CANARY 5%& lkj0 CANARY"
    model = tiny.causal()
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW([*weights, weights[0]], lr=3e-3)  # a canary in the source
    data, collate = tiny.tokenized(rows), tiny.loader().collate_fn
    batches = torch.utils.data.DataLoader(data, 4, collate_fn=collate)  # a canary in the source
    for batch in batches:
        model(**batch).loss.backward()  # a canary in the source
        optimizer.step()
        optimizer.zero_grad()
    raise ValueError(rows[300])
"""


def every_form(path, **options):
    diagnosis = trainwreck.diagnose(path, **options)
    forms = [repr(diagnosis), json.dumps(diagnosis.to_dict()), diagnosis.to_markdown(), diagnosis.to_html()]
    return "\n".join(forms).lower()


def outcomes(diagnosis):
    findings = [(one.detector, one.severity, one.run, one.step) for one in diagnosis.findings]
    unchecked = [(one.detector, one.run, one.applicable) for one in diagnosis.not_checked]
    return diagnosis.verdict, findings, diagnosis.passed, unchecked


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (script := home / "canary-project" / "train.py").parent.mkdir()
    script.write_text(SCRIPT)

    def train():
        with pytest.raises(ValueError, match="CANARY"):
            runpy.run_path(str(script))["train"]()

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        record(train, home / "canary-recording")
    return home / "canary-recording"


def test_a_recording_with_text_gives_the_same_outcomes_and_none_of_its_text(recording):
    whole, bare = trainwreck.diagnose(recording), trainwreck.diagnose(recording, text=False)
    for private in ("CANARY", "DataLoader(data", "canary-project/", "torch warned"):
        assert private in repr(whole)
    assert outcomes(bare) == outcomes(whole)
    found = {one.detector: one for one in bare.findings}
    assert "Row 300 had a loss" in found["outlier-samples"].message
    assert found["outlier-samples"].location.file == "train.py"
    assert found["library-warning"].message == LEFT_OUT  # which only the warning's text shows

    report = every_form(recording, text=False)
    for private in (
        CANARY,
        "DataLoader(data",
        "torch warned",
        "duplicate parameters",
        "harbour",
        "juniper",
        str(recording.parent),
    ):
        assert private.lower() not in report
    [run] = json.loads(bare.to_html().partition('id="data">')[2].partition("</script>")[0])
    samples = [sample for step in run["steps"] for sample in step["samples"]]
    assert samples
    assert "may hold training text" not in report
    assert not any(sample["tokens"] or sample["text"] for sample in samples)


@pytest.mark.parametrize("form", [[], ["--json"], ["--markdown"]])
def test_the_command_prints_and_writes_no_canary(recording, form, tmp_path):
    page = tmp_path / "canary.html"
    ended = run_command("diagnose", recording, "--no-text", "--html", page, *form)
    assert ended.status == 1
    assert "outlier-samples" in ended.out
    assert CANARY not in (ended.out + ended.err + page.read_text(encoding="utf-8")).lower()


def test_the_causes_in_released_recordings_keep_their_wording(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats" / "recordings-1-cases.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for folder in tmp_path.iterdir():
        bare = trainwreck.diagnose(folder, text=False)
        assert outcomes(bare) == outcomes(trainwreck.diagnose(folder))
        assert bare.findings
        assert LEFT_OUT not in repr(bare), folder.name


def test_a_log_gives_away_neither_its_name_nor_its_runs_nor_its_cells(tmp_path):
    rows = [f"canary-{run},{step},{3 - step / 20}" for run in "ab" for step in range(1, 21)]
    rows[7], rows[30] = "canary-a,8,it's a \"canary", "canary-b,11,nan"
    (log := tmp_path / "canary.csv").write_text("\n".join(["run,step,loss", *rows, ""]))
    assert all(private in every_form(log) for private in ("canary.csv", "canary-b"))
    assert CANARY not in every_form(log, text=False)
    assert outcomes(trainwreck.diagnose(log, text=False)) == outcomes(trainwreck.diagnose(log))


def test_a_saved_model_gives_away_neither_its_name_nor_its_files_nor_its_tokens(tmp_path):
    folder, tokenizer = tmp_path / "canary-model", tiny.tokenizer()
    tiny.causal(vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.add_tokens(["<canary_word>", "<canary_im_end>"])
    tokenizer.chat_template = "{{ messages }}<canary_im_end>"
    tokenizer.save_pretrained(folder)
    (folder / "canary-extra.safetensors").touch()
    whole, bare = every_form(folder), every_form(folder, text=False)
    assert all(f"canary{end}" in whole for end in ("-model", "-extra", "_word", "_im_end"))
    assert CANARY not in bare
    assert f"ends a turn with {HIDDEN} (id {len(tokenizer) - 1})" in bare


def test_what_was_printed_during_the_run_is_not_quoted():
    alarm = Alarm(
        9,
        "formatter-skipped",
        "error",
        CANARY,
        CANARY,
        1,
        None,
        {CANARY: CANARY},
        ("canary/a.py", 3),
        None,
        CANARY,
    )
    diagnosis = diagnose_without_text([LabelledRun("Model", recorded_run(), (alarm,))], ignore={})
    assert diagnosis.findings[0].detector == "formatter-skipped"
    assert CANARY not in str(diagnosis)


@dataclass(frozen=True)
class Part:
    words: str
    count: int


class NewEvent(Event):
    count: int = 3
    side: Literal["left", "right"] | None = "left"
    example: str | None = CANARY
    lines: tuple[str, ...] = (CANARY,)
    token_ids: tuple[int, ...] = (90210, 90210)
    parts_: tuple[Part, ...] = (Part(CANARY, 2),)
    raw: bytes = CANARY.encode()
    layer: Public[str] = "lm_head"
    quote: Private[str | None] = CANARY
    file: SourceFile[str] = f"{CANARY}/train.py"
    by_word: dict[str, int]


def test_a_field_that_nobody_has_marked_is_hidden():
    run = recorded_run()
    run = replace(
        run, events=(NewEvent(by_word={CANARY: 1}),), settings={"run_name": CANARY, "optim": "adamw"}
    )
    run = replace(run, blind_spots={"a": "failed (OSError('/canary'))"}, failed_parts=frozenset("a"))
    bare = without_text(LabelledRun("Model", run)).run
    [event] = bare.events
    assert (event.count, event.side, event.parts_[0].count, event.token_ids) == (3, "left", 2, ())
    assert (event.layer, event.quote, event.file) == ("lm_head", None, "train.py")
    assert bare.settings == {"run_name": HIDDEN, "optim": "adamw"}
    assert CANARY not in str((event, bare.blind_spots))
