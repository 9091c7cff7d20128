"""Whether a change helped."""

import json

import pytest
import torch

from recorder import tiny
from report.commands import run_command
from trainwreck.compare.comparison import compare_runs
from trainwreck.run.model import Alarm
from watching import record, watching


def compared(old, new):
    return json.loads(run_command("compare", old, new, "--json").out)


def evaluating(every, steps=24, model=None, **settings):
    trainer = tiny.trainer(model, max_steps=steps, per_device_eval_batch_size=4, **settings)
    trainer.eval_dataset = tiny.tokenized(tiny.texts(16, seed=5))
    trainer.args.eval_strategy, trainer.args.eval_steps = "steps", every
    trainer.train()
    return trainer


def test_a_fix_loses_its_finding_and_is_better_only_on_the_same_rows(tmp_path):
    def recorded(name, rate, masked=0):
        def train():
            trainer = tiny.trainer(learning_rate=rate, max_steps=12, per_device_eval_batch_size=4)
            trainer.train()
            held_out = tiny.tokenized(tiny.texts(16, seed=5))
            held_out = held_out.map(lambda row: {"labels": [-100] * masked + row["labels"][masked:]})
            trainer.evaluate(held_out)

        record(train, tmp_path / name)
        return tmp_path / name

    idle, fixed, relabelled = (
        recorded("idle", 0.0),
        recorded("fixed", 3e-3),
        recorded("relabelled", 3e-3, masked=3),
    )
    helped = compared(idle, fixed)
    assert "zero-lr" in helped["findings"]["gone"] and not helped["findings"]["new"]
    assert (helped["held_out"]["verdict"], helped["held_out"]["batches"]) == ("better", 4)
    hurt = compared(fixed, idle)
    assert "zero-lr" in hurt["findings"]["new"] and hurt["held_out"]["verdict"] == "worse"
    assert compared(fixed, fixed)["held_out"]["verdict"] == "alike"
    assert compared(fixed, relabelled)["held_out"]["verdict"] == "other-rows"
    assert "The new run is better, beyond noise." in run_command("compare", idle, fixed).out


def test_the_schedules_position_at_a_resume_is_no_changed_setting(tmp_path):
    def trainer():
        return tiny.trainer(max_steps=4, save_strategy="steps", save_steps=2, output_dir=str(tmp_path))

    record(lambda: trainer().train(), tmp_path / "straight")
    record(lambda: trainer().train(str(tmp_path / "checkpoint-2")), tmp_path / "resumed")
    changed = compared(tmp_path / "straight", tmp_path / "resumed")["settings"]
    assert [setting["name"] for setting in changed] == ["first_step"]


def test_evaluating_more_often_makes_no_run_worse(tmp_path):
    for every in (12, 1):
        record(lambda every=every: evaluating(every), tmp_path / str(every))
    held_out = compared(tmp_path / "12", tmp_path / "1")["held_out"]
    assert held_out["verdict"] not in ("better", "worse")
    assert held_out["old"] == pytest.approx(held_out["new"], rel=0.01)


def test_a_script_is_judged_by_its_last_stage(tmp_path):
    record(lambda: evaluating(6, steps=6), tmp_path / "one")
    with watching(tmp_path / "two"):
        evaluating(24, model=evaluating(6, steps=6).model)
    assert compared(tmp_path / "one", tmp_path / "two")["held_out"]["verdict"] == "better"


def test_a_test_set_that_is_evaluated_after_training_is_not_the_last_held_out_loss(tmp_path):
    test_set = tiny.tokenized([text.upper() for text in tiny.texts(16)])
    plain = record(lambda: evaluating(8), tmp_path / "plain")
    tested = record(lambda: evaluating(8).evaluate(test_set), tmp_path / "tested")
    assert tested.curve("eval_loss").values.tolist() == plain.curve("eval_loss").values.tolist()
    assert tested.curve("after_training/eval_loss").values[0] > plain.curve("eval_loss").values[-1]
    assert compared(tmp_path / "plain", tmp_path / "tested")["held_out"]["verdict"] == "alike"


def test_a_gain_on_one_evaluation_set_does_not_hide_a_loss_on_another(tmp_path):
    def train(case):
        rows = tiny.tokenized(list(map(case, tiny.texts(64))))
        trainer = tiny.trainer(rows=rows, max_steps=24, per_device_eval_batch_size=1)
        trainer.train()
        held_out = tiny.texts(40, seed=5)
        trainer.evaluate(
            {one.__name__: tiny.tokenized(list(map(one, held_out))) for one in (str.lower, str.upper)}
        )

    for case in (str.lower, str.upper):
        record(lambda case=case: train(case), tmp_path / case.__name__)
    held_out = compared(tmp_path / "lower", tmp_path / "upper")["held_out"]
    assert (held_out["verdict"], held_out["batches"]) == ("mixed", 64)


def test_a_finding_that_was_printed_during_the_run_counts(tmp_path):
    old, new = (record(tiny.loop, tmp_path / name) for name in ("old", "new"))
    said = Alarm(
        said_at=3,
        detector="zero-lr",
        severity="error",
        message="",
        fix="",
        step=1,
        rank=0,
        evidence={},
        location=None,
        setting=None,
    )
    assert compare_runs([old], [new], printed={old: (said,)})[0].findings.gone == ["zero-lr"]


def test_another_rate_in_one_parameter_group_is_named(tmp_path):
    def train(rate):
        model = tiny.Bigram()
        groups = [{"params": model.embed.parameters(), "lr": rate}, {"params": model.head.parameters()}]
        optimizer = torch.optim.AdamW(groups, 1e-2)
        for batch in tiny.loader(shuffle=False):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    old, new = (record(lambda rate=rate: train(rate), tmp_path / str(rate)) for rate in (1e-3, 1e-4))
    assert (
        "The learning rate of embed.weight is 0.0001 in the new"
        in compare_runs([old], [new])[0].first.message
    )
