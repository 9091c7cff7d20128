"""Whether a change helped."""

import json

from recorder import tiny
from report.commands import run_command
from watching import record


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

    def compared(old, new):
        return json.loads(run_command("compare", old, new, "--json").out)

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
    compared = json.loads(run_command("compare", tmp_path / "straight", tmp_path / "resumed", "--json").out)
    assert [setting["name"] for setting in compared["settings"]] == ["first_step"]
