"""Consoles and files in the layouts of other frameworks. The lines are written here, with made-up figures."""

import json
import math
import os
import re
import subprocess
import sys
from itertools import product

import pytest

import trainwreck
from trainwreck.errors import InputError
from trainwreck.run.logs import read_logs

EPOCHS, BATCHES = 4, 5
STEPS = list(range(1, EPOCHS * BATCHES + 1))
BAR = "{p:3d}%|##  | {s}/20 [00:03<00:09,  1.24s/it"
# s is the step, e the epoch from 1, b the batch within it, and x the loss.
BY_STEP = {
    "diffusers": "Steps: " + BAR + ", lr=0.0001, step_loss={x}]",
    "kohya": "steps: " + BAR + ", avr_loss={x}]",
    "lightning": "Epoch {e}: {p:3d}%|## | {b}/5 [00:01<00:01, 9.1it/s, v_num=0, train_loss={x}]",
    "timm": "Train: {e} [{b:4d}/5 ({p:3d}%)]  Loss: {x} (3.33)  Time: 0.2s,  99.1/s  LR: 1.000e-04  Data: 0.1 (0.1)",
    "torchvision": "Epoch: [{e}]  [{b:3d}/5]  eta: 0:01:02  lr: 0.1  loss: {x} (3.3)  acc1: 0.5 (0.4)",
    "mmengine": "05/06 10:11:12 - mmengine - INFO - Epoch(train)  [{e}][{b}/5]  lr: 4e-04  loss: {x}  loss_cls: 0.1",
    "mmengine by iteration": "mmengine - INFO - Iter(train) [{s:3d}/20]  lr: 4e-04  eta: 0:10:00  loss: {x}",
    "nanoGPT": "iter {s}: loss {x}, time 50.1ms, mfu 7.50%",
    "nanochat": "step {s:05d}/00020 ({p}.00%) | loss: {x} | lrm: 1.00 | tok/sec: 1,000,123",
    "llm.c": "step {s:4d}/20 | loss {x} (+nanz)| norm 1.25 (+nanz)| lr 3.00e-04 | 99.0 ms | 50.0% bf16 MFU",
    "llm.c's file": "s:{s} trl:{x} lr:0.000100 norm:1.25",
    "Megatron": " iteration {s:8d}/      20 | consumed samples: 64 | learning rate: 1.0E-04 | global batch size:  8 |"
    " lm loss: {x} | loss scale: 1.0 | grad norm: 1.2 | number of skipped iterations:   0 |",
    "DeepSpeed-Chat": "Epoch: {e}, Step: {b}, Rank: 0, loss = {x}",
    "verl": "\x1b[36m(Runner pid=7)\x1b[0m step:{s} - actor/pg_loss:{x} - critic/score/mean:0.5 - timing/step:3.0",
    "a tensor": "step {s} loss tensor({x}, grad_fn=<NllLossBackward0>)",
    "a header of its own": "Epoch {e}/4\nbatch {b} loss {x}",
}
BY_EPOCH = {
    "Keras 2": "Epoch {s}/20\n 3/50 [=>....] - ETA: 1s - loss: 9.0\b\b\b\r50/50 [======] - 2s - loss: {x}",
    "Keras 3": "Epoch {s}/20\n 3/50 ━━━ 1s 1ms/step - loss: 9.0\r50/50 ━━━ 2s 1ms/step - acc: 0.8 - loss: {x}",
    "Keras, quiet": "Epoch {s}/20\n50/50 - 2s - 4ms/step - loss: {x}",
    "ultralytics": "  Epoch  GPU_mem  box_loss  cls_loss  Instances  Size\n"
    "  {s}/20  2.1G  7  7  31  640:  50%|#  | 3/6 [00:01<00:01]\r"
    "  {s}/20  2.1G  {x}  0  40  640: 100%|###| 6/6 [00:02<00:00]",
}
LAYOUTS = BY_STEP | BY_EPOCH
LOSSES = [round(3 - step / 16, 4) for step in STEPS]


def console(layout, losses=LOSSES):
    places = [{"s": s, "e": (s - 1) // BATCHES + 1, "b": (s - 1) % BATCHES + 1, "p": 5 * s} for s in STEPS]
    return [layout.format(x=loss, **place) for place, loss in zip(places, losses, strict=True)]


def read(folder, lines, name="train.log"):
    (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return read_logs(folder / name)


@pytest.mark.parametrize("space", [" ", "\u00a0"], ids=["plain", "pasted"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_steps_and_values_need_no_option(name, space, tmp_path):
    (one,) = read(tmp_path, [line.replace(" ", space) for line in console(LAYOUTS[name])])
    assert one.run.curve("loss").steps.tolist() == STEPS
    assert one.run.curve("loss").values.tolist() == LOSSES
    assert ("steps count the epochs" in one.remarks) == (name in BY_EPOCH)


@pytest.mark.parametrize("name", LAYOUTS)
def test_what_a_launcher_or_a_logger_puts_around_each_line_changes_nothing(name, tmp_path):
    lines = re.split("[\n\r]", "\n".join(console(LAYOUTS[name])))
    for form in (
        "> {0}",
        "[rank0]: {0}",
        "2026-05-06T10:11:12.123Z {0}",
        "05/06 10:11:12 - INFO - {0}",
        "{0}\n{0}",
    ):
        (one,) = read(tmp_path, list(map(form.format, lines)))
        assert one.run.curve("loss").steps.tolist() == STEPS, form
        assert one.run.curve("loss").values.tolist() == LOSSES, form


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_nan_on_a_line_of_any_other_layout_is_never_lost(name, tmp_path):
    others = [*BY_STEP.values(), "loss = {x}", "epoch {e} | mean loss {x}"]
    for other, at in product(others, (1, BATCHES + 3)):  # in the first epoch, and in a later one
        lines = console(LAYOUTS[name])
        lines.insert(at, console(other, [math.nan] * len(STEPS))[at - 1])
        runs = read(tmp_path, lines)
        is_kept = any(math.isnan(value) for one in runs for value in one.run.curve("loss").values)
        # A second counter that is also called `step` looks like a resume, which replaces the steps that it repeats.
        assert is_kept or (name == "DeepSpeed-Chat" and "go back over" in runs[0].label), (other, at)


def test_a_stray_loss_does_not_join_the_terms_that_are_summed(tmp_path):
    lines = console(BY_EPOCH["ultralytics"])
    lines.insert(4, "step:4 - actor/pg_loss:77.0")
    (one,) = read(tmp_path, lines)
    assert one.run.curve("loss").values.tolist() == LOSSES
    assert "1 line of a loss under another name was left out" in one.remarks


@pytest.mark.parametrize(
    ("name", "evaluation"),
    [
        ("nanoGPT", "step 10: train loss 2.0, val loss 1.5"),
        (
            "timm",
            "Test: [   0/1]  Time: 0.1 (0.1)  Loss: 1.0 (1.0)\nTest: [   1/1]  Time: 0.1 (0.1)  Loss: 2.0 (1.5)",
        ),
        ("Megatron", " validation loss at iteration 10 | lm loss value: 1.5E+00 | lm loss PPL: 4.48E+00 |"),
        ("llm.c", "val loss 1.5"),
        ("DeepSpeed-Chat", f"***** Evaluating perplexity, Epoch 2/4 *****\nppl: {math.exp(1.5)}"),
    ],
)
def test_an_evaluation_lands_on_its_step(name, evaluation, tmp_path):
    lines = console(LAYOUTS[name])
    lines.insert(9 if name == "nanoGPT" else 10, evaluation)
    (one,) = read(tmp_path, lines)
    assert one.run.curve("loss").values.tolist() == LOSSES
    assert one.run.curve("eval_loss").at(10) == pytest.approx(1.5)


def test_a_second_stage_may_spell_its_loss_otherwise(tmp_path):
    first, second = read(
        tmp_path, console("step {s} | loss: {x}") + console("Step {s} | Training loss: {x}")[:9]
    )
    assert [len(one.run.curve("loss")) for one in (first, second)] == [20, 9]


def test_keras_evaluate_is_no_epoch(tmp_path):
    (one,) = read(tmp_path, [*console(BY_EPOCH["Keras 2"]), "7/7 [======] - 0s - loss: 9.0"])
    assert one.run.curve("loss").values.tolist() == LOSSES


def test_the_report_says_what_was_left_out(tmp_path):
    read(tmp_path, [*console(BY_STEP["nanoGPT"]), "the mean loss: 2.5"])
    assert "1 line of a loss with no step was left out" in repr(trainwreck.diagnose(tmp_path / "train.log"))


def test_a_folder_says_what_was_assumed_of_its_state(tmp_path):
    history = [{"step": step, "ce_loss": loss} for step, loss in zip(STEPS, LOSSES, strict=True)]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    assert read_logs(tmp_path)[0].remarks == ("'ce_loss' read as the training loss",)


@pytest.mark.parametrize("joiner", ["_", " "])
def test_terms_are_summed_for_training_and_for_validation(joiner, tmp_path):
    header = "epoch, train/box_loss, train/cls_loss, val/box_loss, val/cls_loss".replace("_", joiner)
    (one,) = read(tmp_path, [header, *console("{s}, {x}, 1, 2, 3")])
    assert one.run.curve("loss").values == pytest.approx([loss + 1 for loss in LOSSES])
    assert set(one.run.curve("eval_loss").values) == {5}


def test_steps_that_are_skipped_with_no_loss_at_a_scale_of_one_are_an_alarm(tmp_path):
    line = " iteration {s}/ 20 | loss scale: 1.0 | grad norm: nan | number of skipped iterations: 1 |"
    read(tmp_path, console(line)[:3])
    assert [one.detector for one in trainwreck.diagnose(tmp_path / "train.log").findings] == ["nonfinite"]


def test_a_setting_is_no_loss_and_a_rate_alone_is_not_clean(tmp_path):
    read(tmp_path, ['"loss_scale_window": 100', *console("step={s}, skipped=0, lr=[5e-05, 5e-05]")])
    assert trainwreck.diagnose(tmp_path / "train.log").verdict == "undecided"


def test_a_long_preamble_is_refused_with_the_limit(tmp_path):
    with pytest.raises(InputError, match="first 4 MiB"):
        read(tmp_path, ["." * 999] * 4200 + console(BY_STEP["nanoGPT"]))


def test_mlflows_files_alone_and_together(tmp_path):
    (tmp_path / "metrics").mkdir()
    for name in ("loss", "eval_loss"):
        (one,) = read(tmp_path / "metrics", console("17000000000{s:02d} {x} {s}"), name)
        assert one.run.curve(name).values.tolist() == LOSSES
    (both,) = read_logs(tmp_path)
    assert {name: curve.steps.tolist() for name, curve in both.run.curves.items()} == {
        "loss": STEPS,
        "eval_loss": STEPS,
    }


WANDB_RUN = """
import wandb
with wandb.init(mode="offline") as run:
    for step in range(1, 401):
        run.log({"train/loss": 1 / step if step < 400 else float("nan"), "train/global_step": 10 * step})
"""


def test_a_run_folder_that_wandb_wrote(tmp_path):
    homes = dict.fromkeys(
        ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path)
    )
    silent = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    subprocess.run(
        [sys.executable, "-c", WANDB_RUN], env=os.environ | homes | silent, cwd=tmp_path, check=True
    )
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    (whole,) = read_logs(folder)
    assert whole.run.curve("loss").steps.tolist() == list(range(10, 4001, 10))
    assert math.isnan(whole.run.curve("loss").at(4000))
    assert not whole.remarks

    (log,) = folder.glob("*.wandb")
    log.write_bytes(log.read_bytes()[:40_001])
    (cut,) = read_logs(log)
    assert 0 < len(cut.run.curve("loss")) < 400
    assert "cut off" in cut.remarks[0]

    log.write_bytes(log.read_bytes()[:20])
    with pytest.raises(InputError, match="no record of a loss"):
        read_logs(log)
