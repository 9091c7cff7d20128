"""What the recorder takes from an emulated GPU: no more memory than the run's own peak, and two reads a step."""

import gc
import time
import weakref

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from recorder import emulated, tiny
from trainwreck.detectors.judge import judge
from trainwreck.recorder.loop import run_recorder
from trainwreck.recorder.loop.clipping_norms import ClippingNorms
from trainwreck.recorder.process import forward_hook, watchdog
from trainwreck.run.recording import read_recording
from trainwreck.run.records.gradients import NanOrigin
from watching import alarms, faults_of_the_recorder, record, watching

MAX_PEAK = 1.02


class SpoiledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.nan


def full_fine_tuning():
    """Most of the memory is weights and optimizer state."""
    model = tiny.causal("qwen2", vocab_size=4096, hidden_size=256, intermediate_size=1024, use_cache=False)
    model.gradient_checkpointing_enable()
    return model, (1, 120)


def adapter_with_a_large_vocabulary():
    """Most of the memory is logits."""
    model = tiny.causal("qwen2", vocab_size=152_064, hidden_size=8, use_cache=False)
    return get_peft_model(model, LoraConfig(target_modules=["q_proj"], r=2)), (1, 64)


def long_sequences():
    model = tiny.causal("qwen2", vocab_size=152_064, hidden_size=8, use_cache=False)
    return get_peft_model(model, LoraConfig(target_modules=["q_proj"], r=2)), (1, 4096)


def peak_of(make, out, steps=3, spoil=None, capacity=None):
    """`spoil` wraps the second layer's MLP for the last step."""
    model, shape = make()
    optimizer = torch.optim.AdamW([w for w in model.train().parameters() if w.requires_grad], 1e-3)
    mlp = next(part for name, part in model.named_modules() if name.endswith("layers.1.mlp"))
    with watching(out), emulated.DeviceMemory(model, capacity) as memory:
        for step in range(1, steps + 1):
            if spoil and step == steps:
                mlp.forward = lambda values, sound=mlp.forward: spoil(sound(values))
            ids = torch.randint(model.config.vocab_size, shape)
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return memory.peak


@pytest.mark.parametrize(
    "make",
    [
        full_fine_tuning,
        adapter_with_a_large_vocabulary,
        pytest.param(long_sequences, marks=pytest.mark.costly),
    ],
)
def test_the_probes_fit_where_the_run_fills_95_percent(make, tmp_path, record_property):
    plain = peak_of(make, None)
    watched = peak_of(make, tmp_path, capacity=plain / 0.95)
    record_property("peak", watched / plain)
    assert watched <= MAX_PEAK * plain
    (run,) = read_recording(tmp_path)
    assert not run.blind_spots
    assert not alarms(run)
    assert {"future-leak", "gradient-mismatch"} <= set(judge(run).passed)


@pytest.mark.parametrize("make", [full_fine_tuning, adapter_with_a_large_vocabulary])
@pytest.mark.parametrize(
    ("spoil", "stage"), [(SpoiledGradient.apply, "backward"), (lambda values: values * torch.nan, "forward")]
)
def test_a_nan_is_traced_within_the_runs_own_peak(make, spoil, stage, tmp_path, record_property):
    plain = peak_of(make, None, spoil=spoil)
    watched = peak_of(make, tmp_path, spoil=spoil, capacity=plain / 0.95)
    record_property("peak", watched / plain)
    assert watched <= MAX_PEAK * plain
    (run,) = read_recording(tmp_path)
    assert not faults_of_the_recorder(run)
    origin = run.events_of(NanOrigin)[0]
    assert origin.stage == stage
    assert origin.module.endswith("layers.1.mlp")


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("scaled", [False, True])
def test_an_ordinary_step_reads_twice_and_never_before_its_last_backward_pass(
    accumulation, scaled, tmp_path, monkeypatch
):
    model, per_step = tiny.causal().train(), []
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", enabled=scaled)
    with watching(tmp_path), emulated.device_reads(monkeypatch) as reads:
        batches = iter(tiny.loader(tiny.texts(4 * accumulation * 30)))
        for _ in range(30):
            reads.clear()
            for _ in range(accumulation):
                scaler.scale(model(**next(batches)).loss / accumulation).backward()
            during_the_passes = list(reads)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            per_step.append((during_the_passes, list(reads)))
    for during_the_passes, in_all in per_step[17:]:  # steps 16 and 17 are the last whose state is recorded
        assert not during_the_passes
        assert 1 <= len(in_all) <= 2
    (run,) = read_recording(tmp_path)
    assert not alarms(run)
    assert all(sample.row is not None and sample.loss for sample in run.batches.samples(25))


@pytest.mark.parametrize("make", [tiny.trainer, tiny.sft])
def test_a_trainers_ordinary_step_reads_twice(make, tmp_path, monkeypatch):
    from transformers import TrainerCallback

    class Count(TrainerCallback):
        def on_step_begin(self, *_, **__):
            before.append(len(reads))

    before = []
    with watching(tmp_path), emulated.device_reads(monkeypatch) as reads:
        made = make(max_steps=24, gradient_accumulation_steps=2)
        made.add_callback(Count)
        made.train()
    assert len(reads[before[17] :]) <= 2 * len(before[17:])


def test_the_watchdog_keeps_no_tensor_of_a_slow_step_alive(tmp_path):
    def slow_work():
        activations = torch.ones(8)
        time.sleep(3.5 * watchdog.TICK_SECONDS)
        return weakref.ref(activations)

    gc.disable()
    try:
        with watching(tmp_path):
            tiny.loop()
            activations = slow_work()
            time.sleep(0.2)
            assert activations() is None
    finally:
        gc.enable()


class Rescaling(transformers.Trainer):
    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        for weight in model.parameters():
            weight.grad.mul_(3)
        return loss


class Alternating(transformers.Trainer):
    """From the fifth step, as many parameters have a gradient as before, and they are other ones."""

    def training_step(self, model, *args, **kwargs):
        first, *_, last = model.parameters()
        first.requires_grad_(self.state.global_step < 4)
        last.requires_grad_(self.state.global_step not in (1, 2, 3))
        try:
            return super().training_step(model, *args, **kwargs)
        finally:
            model.requires_grad_(True)


class Unfreezing(transformers.Trainer):
    def training_step(self, model, *args, **kwargs):
        next(model.parameters()).requires_grad_(self.state.global_step >= 5)
        return super().training_step(model, *args, **kwargs)


@pytest.mark.parametrize(
    ("kind", "measured"),
    [
        (transformers.Trainer, [1, 2, 3, 4, 8]),
        (Rescaling, list(range(1, 13))),
        (Alternating, [1, 2, 3, 4, 8]),
        (Unfreezing, [1, 2, 3, 4, 8]),
    ],
)
def test_the_norms_of_clipping_stand_in_only_where_they_are_the_recorders_own(
    kind, measured, tmp_path, monkeypatch
):
    steps, measure, original = [], run_recorder.gradient_norms, torch.linalg.vector_norm

    def train():
        trainer = tiny.trainer(kind=kind, max_steps=12)
        monkeypatch.setattr(
            run_recorder,
            "gradient_norms",
            lambda *given: steps.append(trainer.state.global_step + 1) or measure(*given),
        )
        trainer.train()

    shared = record(train, tmp_path / "shared")
    assert steps == measured and torch.linalg.vector_norm is original
    monkeypatch.setattr(ClippingNorms, "are_wanted", lambda *_: False)
    own = record(train, tmp_path / "own")
    assert len(own.curve("grad_norm")) == 12
    assert shared.curve("grad_norm").values.tolist() == own.curve("grad_norm").values.tolist()
    assert shared.layer_gradients.norms.tolist() == own.layer_gradients.norms.tolist()


def test_the_norms_are_those_before_clipping_once_another_thread_trains(tmp_path, monkeypatch):
    trainers = []

    def train():
        trainers.append(tiny.trainer(max_steps=7, max_grad_norm=0.01))
        monkeypatch.setattr(forward_hook, "other_threads_train", lambda: trainers[0].state.global_step >= 5)
        trainers[0].train()

    measured = record(train, tmp_path, probes=False).curve("grad_norm").values.tolist()
    logged = [entry["grad_norm"] for entry in trainers[0].state.log_history if "grad_norm" in entry]
    assert measured == pytest.approx(logged, rel=1e-4)
