"""An alarm is true, and a check that passed has looked."""

import random
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
from torch.nn import functional

import trainwreck
from detectors.causes.parts import batches, evaluate, folds, mlp, pictures, points, train
from recorder import tiny
from trainwreck.detectors.base import NotChecked
from trainwreck.detectors.causes.distributed import data_never_seen
from trainwreck.detectors.causes.preference import no_reward_variance
from trainwreck.detectors.judge import judge
from trainwreck.run.measurements.data import Loader
from trainwreck.run.measurements.update import PreferenceFigures
from trainwreck.run.model import Run
from trainwreck.run.recording import read_recording
from watching import alarms, record, watching


def finding_of(run, detector):
    return next((one for one in judge(run).findings if one.detector == detector), None)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("change", "severity"), [("noise", "note"), ("stale", "error"), ("flipped", "error")]
)
def test_noise_in_the_gradient_is_told_from_a_wrong_gradient(change, severity, seed, tmp_path):
    torch.manual_seed(seed)
    model, earlier = mlp(), {}

    def between():
        for weight in model.parameters():
            own = weight.grad.clone()
            if change == "noise":
                weight.grad.add_(0.05 * 3**seed * torch.randn_like(own))
            else:
                weight.grad.copy_(earlier.get(weight, own) if change == "stale" else -own)
            earlier[weight] = own

    run = record(lambda: train(model, batches(points(160)), between=between), tmp_path)
    assert finding_of(run, "gradient-mismatch").severity == severity


def accumulate(zero_each=False, divide_loss=True, divide_gradients=False):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for index, (inputs, targets) in enumerate(batches(points(320), 8)):
        if zero_each or index % 4 == 0:
            optimizer.zero_grad(set_to_none=False)
        (functional.cross_entropy(model(inputs), targets) / (4 if divide_loss else 1)).backward()
        if index % 4 == 3:
            for weight in model.parameters() if divide_gradients else ():
                weight.grad /= 4
            optimizer.step()


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ({}, []),
        ({"zero_each": True}, ["gradients-discarded"]),
        ({"divide_loss": False}, ["loss-misscaled"]),
        ({"divide_loss": False, "divide_gradients": True}, []),
    ],
)
def test_accumulation_with_gradients_that_are_zeroed_in_place(loop, expected, tmp_path):
    assert list(alarms(record(lambda: accumulate(**loop), tmp_path))) == expected


@pytest.mark.parametrize("moved_by", ["reshape", "permute"])
def test_a_class_axis_that_cannot_be_followed_does_not_pass(moved_by, tmp_path):
    def loss(logits, masks):
        logits = logits * 2  # hides the layer that made them
        logits = logits.permute(0, 2, 3, 1) if moved_by == "permute" else logits
        return functional.cross_entropy(logits.reshape(-1, 2), masks.flatten())

    judged = judge(record(lambda: train(torch.nn.Conv2d(3, 2, 1), batches(pictures(48)), loss), tmp_path))
    assert ("loss-wrong-input" in judged.passed) == (moved_by == "permute")
    assert "loss-wrong-input" not in judged.not_applicable


def remember_only(rows, monkeypatch):
    monkeypatch.setattr("trainwreck.recorder.records.batch.trained_rows.MAX_REMEMBERED", rows)


@pytest.mark.parametrize(("limit", "outcome"), [(100_000, "finding"), (100, "unseen")])
def test_folds_that_cannot_be_followed_do_not_pass(limit, outcome, tmp_path, monkeypatch):
    remember_only(limit, monkeypatch)
    with watching(tmp_path):
        torch.manual_seed(0)
        model = mlp()
        for taught, held_out in folds(points(300)):
            train(model.train(), batches(taught))
            evaluate(model.eval(), batches(held_out))
    run = read_recording(tmp_path)[-1]
    assert ("evaluation-leak" in alarms(run)) == (outcome == "finding")
    assert ("could not be followed" in judge(run).not_checked.get("evaluation-leak", "")) == (
        outcome == "unseen"
    )


@pytest.mark.parametrize("leaked", [0, 20])
def test_a_leak_among_rows_that_were_not_remembered_does_not_pass(leaked, tmp_path, monkeypatch):
    remember_only(160, monkeypatch)

    def script():
        torch.manual_seed(0)
        model, data = mlp(), points(600)
        train(model, batches([one[:500] for one in data]))
        evaluate(model.eval(), batches([one[500 - leaked :] for one in data]))

    assert ("evaluation-leak" in judge(record(script, tmp_path)).passed) == (not leaked)


def test_one_step_whose_clipping_meets_no_gradient_does_not_pass(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        inputs, classes = points(16)
        loss = functional.cross_entropy(model(inputs), classes)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        loss.backward()
        optimizer.step()

    assert "met no gradient" in judge(record(script, tmp_path)).not_checked["clipping-misplaced"]


def test_a_model_too_noisy_to_show_mixed_samples_does_not_pass(tmp_path):
    class Noisy(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs + torch.tensor([[random.gauss(0, 1)] for _ in inputs]))

    random.seed(0)
    run = record(lambda: train(Noisy(12, 4), batches(points(64))), tmp_path)
    assert "from call to call" in judge(run).not_checked["samples-mixed"]


def test_rewards_that_are_all_equal_so_far_do_not_pass():
    figures = {field.name: None for field in fields(PreferenceFigures)} | {"rank": 0, "equal_groups": 1.0}
    events = tuple(PreferenceFigures(**figures | {"step": step}) for step in (1, 2, 3))
    with pytest.raises(NotChecked, match="too soon"):
        no_reward_variance.check(Run({}, settings={"objective": "grpo"}, events=events))


def test_a_split_that_was_not_seen_does_not_pass():
    loader = Loader(**{field.name: None for field in fields(Loader)} | {"splits": []})
    with pytest.raises(NotChecked, match="not seen how"):
        data_never_seen.check(Run({}, settings={"world_size": 2}, events=(loader,)))


def test_an_attempt_that_never_trained_is_not_cleared_by_an_earlier_run(tmp_path):
    def sound_run():
        torch.manual_seed(0)
        with trainwreck.watch(out=tmp_path / "_trainwreck"):
            train(mlp(), batches(points(320)))
        return trainwreck.diagnose(tmp_path / "_trainwreck")

    assert sound_run().verdict == "clean"
    (tmp_path / "bad.py").write_text("import nosuchmodule")
    subprocess.run([sys.executable, "-m", "trainwreck", "watch", "bad.py"], cwd=tmp_path, check=False)
    diagnosis = trainwreck.diagnose(tmp_path / "_trainwreck")
    assert diagnosis.verdict == "undecided"
    assert "status 1 before any training" in repr(diagnosis)
    assert sound_run().verdict == "clean"
    assert [run.last_step for run in read_recording(tmp_path / "_trainwreck")] == [20, 20]


def test_layers_that_are_unfrozen_into_the_optimizer_get_no_note(tmp_path):
    def script():
        model = torch.nn.Sequential(
            torch.nn.Sequential(torch.nn.Linear(12, 12), torch.nn.BatchNorm1d(12)), mlp()
        )
        model[0].requires_grad_(False).eval()
        optimizer = torch.optim.Adam(model[1].parameters(), 1e-2)
        train(model, batches(points(160)), epochs=2, optimizer=optimizer)
        optimizer.add_param_group({"params": model[0].requires_grad_().train().parameters()})
        train(model, batches(points(160)), epochs=5, optimizer=optimizer)

    torch.manual_seed(0)
    assert not judge(record(script, tmp_path)).findings


@pytest.mark.parametrize(("keeps_the_best", "severity"), [(False, "warning"), (True, "note")])
def test_overfitting_is_no_alarm_where_the_best_checkpoint_is_loaded(keeps_the_best, severity, tmp_path):
    def script():
        trainer = tiny.trainer(rows=tiny.tokenized(tiny.texts(4)), max_steps=100, learning_rate=1e-2)
        trainer.eval_dataset = tiny.tokenized(tiny.texts(8, seed=5))
        arguments = trainer.args
        arguments.eval_strategy, arguments.eval_steps = "steps", 10
        arguments.load_best_model_at_end = keeps_the_best
        trainer.train()

    found = {one.detector: one.severity for one in judge(record(script, tmp_path)).findings}
    assert found["overfit"] == severity


def test_a_short_run_whose_rate_is_zero_does_not_pass_the_check_of_its_schedule(tmp_path):
    run = record(lambda: tiny.trainer(max_steps=2, learning_rate=0.0).train(), tmp_path)
    assert "schedule-out-of-step" not in judge(run).passed
