import json
from dataclasses import replace

import numpy as np
import pytest

from report.made_runs import (
    ANSWER,
    JUNK,
    JUNK_ROW,
    SPIKE,
    KeptBatches,
    finding,
    ordinary_batch,
    recorded_run,
    sample_of,
)
from trainwreck.analysis import inspection as inspection_module
from trainwreck.analysis.inspection import inspect_runs
from trainwreck.analysis.suspect_steps import suspect_steps
from trainwreck.detectors.judge import Judgement
from trainwreck.errors import InputError
from trainwreck.report.inspection_text import inspection_text
from trainwreck.report.style import Style
from trainwreck.run.format import MEASURED, STEP_SAMPLE


def shown(*samples, **options):
    return inspection_text(inspect_runs([recorded_run(kept={SPIKE: samples})], step=SPIKE), top=5, **options)


def test_the_default_is_the_most_suspect_step_of_the_most_suspect_run():
    inspection = inspect_runs([recorded_run(spike=None), recorded_run(), recorded_run(spike=None)])
    assert (inspection.run, inspection.step, inspection.samples[0].row) == (1, SPIKE, JUNK_ROW)


def test_a_long_junk_row_comes_before_a_short_hard_one():
    chance, run = np.random.default_rng(0), recorded_run(32, spike=None)
    samples = np.zeros(128, STEP_SAMPLE)
    samples["step"], samples["flags"] = np.arange(128) // 4 + 1, MEASURED
    samples["supervised"], samples["loss"] = chance.integers(8, 30, 128), chance.normal(3.8, 1, 128)
    samples[["supervised", "loss"]][[9, 77]] = [(2, 12.0), (100, 6.3)]
    kept = KeptBatches(dict.fromkeys(range(1, 33), ordinary_batch()))
    run = replace(run, ranks=(replace(run.ranks[0], samples=samples),), batches=kept)
    assert suspect_steps(run, 2) == [20, 3]


def test_a_finding_with_rows_chooses_the_step_if_its_batch_was_kept(monkeypatch):
    findings = (
        finding(detector="without-rows", step=1),
        finding(detector="not-kept", step=30, evidence={"rows": [4]}),
        finding(detector="kept", step=60, evidence={"rows": [0]}),
    )
    monkeypatch.setattr(inspection_module, "judge", lambda *_: Judgement(findings, (), {}, "findings"))
    inspection = inspect_runs([recorded_run()])
    assert (inspection.step, inspection.chosen_by) == (60, "kept")


def test_a_step_is_sought_in_the_runs_that_kept_it():
    runs = [recorded_run(), recorded_run(kept={77: ordinary_batch()})]
    assert inspect_runs(runs, step=77).run == 1
    assert inspect_runs(runs, among=[1]).step == 77


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([], {}, "no training run"),
        ([recorded_run()], {"step": 61}, "step 61 .* was not kept. Nearest kept steps: 1, 60, 120"),
        ([recorded_run()], {"step": 999}, "ends at step 200"),
        ([replace(recorded_run(kept={}), blind_spots={"batches": "the disk was full"})], {}, "disk was full"),
    ],
)
def test_what_cannot_be_shown_is_refused_with_the_cause(runs, options, message):
    with pytest.raises(InputError, match=message):
        inspect_runs(runs, **options)


def test_missing_ranks_are_named():
    inspection = inspect_runs([recorded_run()], step=60)
    assert inspection.to_dict()["missing_ranks"] == [1]
    assert "No batch was kept from rank 1" in inspection_text(inspection, top=5)


def test_rows_and_figures_stand_in_for_batches_that_were_not_kept():
    run = recorded_run()
    table = np.array([(step, 70 + step, 4.5, 15, 25, 0, MEASURED) for step in (60, 61)], STEP_SAMPLE)
    run = replace(run, ranks=(run.ranks[0], replace(run.ranks[1], samples=table)))
    partly, not_at_all = inspect_runs([run], step=60), inspect_runs([run], step=61)
    assert [(s.rank, s.row, s.share) for s in partly.samples] == [(1, 130, 0.75), (0, 0, 0.25)]
    assert "No batch was kept from rank 1, only rows and figures" in inspection_text(partly, top=5)
    assert (not_at_all.kept, [sample.row for sample in not_at_all.samples]) == (False, [131])
    assert "Kept nearby: steps 1, 60, 120" in inspection_text(not_at_all, top=5)


def test_json_is_strict_and_marks_tokens():
    sample = sample_of(("Ask", None), (" fine", 1.0), (" broken", float("nan")), row=3, share=float("nan"))
    document = inspect_runs([recorded_run(kept={SPIKE: [sample]})]).to_dict()
    [found] = json.loads(json.dumps(document, allow_nan=False))["samples"]
    assert {"rank", "micro_batch", "row", "loss", "supervised_tokens", "text"} <= set(found)
    assert found["loss"] == "NaN"
    assert [(t["supervised"], t["costly"]) for t in found["tokens"]] == [
        (False, False),
        (True, False),
        (True, True),
    ]


def test_marks_stand_under_their_tokens_even_after_wide_characters():
    lines = shown(sample_of(("世界:", None), (" ok", 1.0), (" junk", 12.0))).splitlines()
    assert lines[-2:] == ["   | 世界: ok junk", "   |      ---^^^^^"]


def test_colour_replaces_the_marks_and_users_codes_stay_text():
    text = shown(
        sample_of(("Ask", None), (" ok", 1.0), (" \x1b[2J", 12.0)), style=Style(colour=True, width=80)
    )
    assert text.endswith("\x1b[2mAsk\x1b[0m ok\x1b[1;4;31m \\x1b[2J\x1b[0m")


def test_a_long_sample_is_folded_around_its_costly_tokens():
    sample = sample_of((ANSWER * 40, 1.0), (" needle", 12.0), (ANSWER * 40, 1.0))
    folded, full = shown(sample), shown(sample, full=True)
    assert "needle" in folded
    assert folded.count("ferry") < 10
    assert full.count("ferry") == 80


def test_top_limits_the_samples():
    text = inspection_text(inspect_runs([recorded_run()]), top=1)
    assert f"1. row {JUNK_ROW}, 80% of the step's loss" in text
    assert text.endswith("2 more samples, with 20% of the loss. --top 3 shows all.")


def test_data_names_the_source_line(tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text(
        "\n" + "".join(json.dumps({"text": text}) + "\n" for text in ["Something else entirely", JUNK])
    )
    inspection = inspect_runs([recorded_run()], data=data)
    assert [[s["row"] for s in sample["sources"]] for sample in inspection.to_dict()["samples"]] == [
        [1],
        [],
        [],
    ]
    text = inspection_text(inspection, top=2)
    assert "Source: line 3 (row 1), loss 11.0, holds 8 of the 8 high-loss tokens" in text
    assert "Source: not found" in text


def test_costly_tokens_that_no_row_holds_are_not_left_to_the_rows_beside_them(tmp_path):
    data = tmp_path / "rows.txt"
    data.write_text(ANSWER)
    joined = sample_of((ANSWER, 1.0), (JUNK, 11.0), row=0)
    text = inspection_text(inspect_runs([recorded_run(kept={SPIKE: [joined]})], step=SPIKE, data=data), top=1)
    assert "Source: line 1 (row 0), loss 1.00\n   High-loss tokens outside the text that" in text
    assert "8 of 8" in text and "not found" not in text


def test_without_text_rows_are_shown_and_data_is_refused(tmp_path):
    bare = replace(sample_of((ANSWER, 2.0), row=8), text=None, tokens=(), other_inputs={"pixels": (3, 8, 8)})
    assert all(part in shown(bare) for part in ("holds no text", "row 8", "pixels [3, 8, 8]"))
    with pytest.raises(InputError, match="holds none"):
        inspect_runs([recorded_run(kept={SPIKE: [bare]})], data=tmp_path / "rows.txt")
