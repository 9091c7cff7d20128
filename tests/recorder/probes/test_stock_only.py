"""By default `watch` runs only stock code again, so a model that keeps state trains to the same bits."""

import gc
import logging
import os
import signal
from types import SimpleNamespace

import accelerate
import pytest
import torch
from datasets import Dataset

from recorder import stateful, tiny
from trainwreck.analysis.diagnosis import diagnose_runs, read_runs
from trainwreck.recorder.loop.forward_call import capture_inputs
from trainwreck.recorder.probes import stock
from trainwreck.recorder.probes.memory import MemoryBudget
from trainwreck.recorder.probes.replay import Sandbox, sandbox
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.process.options import Options
from trainwreck.report.unchecked import fold_unchecked
from trainwreck.run.measurements.data import Formatter
from trainwreck.run.measurements.model import SampleProbe
from trainwreck.run.recording import read_recording
from trainwreck.run.records.gradients import NanOrigin
from watching import alarms, faults_of_the_recorder, record, watching

DEFAULTS = SimpleNamespace(options=Options(""))


@pytest.fixture(autouse=True)
def room_for_every_probe(monkeypatch):
    monkeypatch.setattr(MemoryBudget, "budget", lambda *_: 2**30)


def trained(build, out, probes=None):
    with pytest.MonkeyPatch.context() as patch, watching(out, probes=probes):
        return stateful.train(build, patch)


def held_back(run):
    return {part for part, remedy in run.remedies.items() if "trainwreck check" in remedy}


@pytest.mark.parametrize("name", stateful.HELD_BACK)
def test_other_code_is_not_run_again(name, tmp_path):
    build = stateful.HELD_BACK[name]
    assert trained(build, tmp_path) == trained(build, None)
    (run,) = read_recording(tmp_path)
    assert held_back(run)
    assert not faults_of_the_recorder(run)


@pytest.mark.parametrize("name", stateful.PROBED)
def test_stock_modules_with_state_are_probed_and_keep_it(name, tmp_path, monkeypatch):
    passes, run_again = [], Sandbox.run
    monkeypatch.setattr(Sandbox, "run", lambda *given: passes.append(1) or run_again(*given))
    build = stateful.PROBED[name]
    assert trained(build, tmp_path) == trained(build, None)
    (run,) = read_recording(tmp_path)
    assert passes
    assert not held_back(run)
    assert not faults_of_the_recorder(run)


def test_running_such_code_again_does_change_the_weights(tmp_path):
    assert trained(stateful.a_subclass, tmp_path, probes=True)[0] != trained(stateful.a_subclass, None)[0]


def test_the_report_says_that_check_would_see_more_and_stays_clean(tmp_path):
    trained(stateful.a_subclass, tmp_path)
    diagnosis = diagnose_runs(read_runs(tmp_path))
    assert diagnosis.verdict == "clean"
    assert "samples-mixed" not in diagnosis.passed
    (gap,) = [gap for gap in fold_unchecked(diagnosis) if "`trainwreck check` would see more" in gap.reason]
    assert "samples-mixed" in gap.what
    assert "Annealed" in gap.reason


@pytest.mark.parametrize("name", ["a subclass", "a deque", "a counter", "a generator of numpy"])
def test_opting_in_probes_them_and_their_state_raises_no_alarm(name, tmp_path):
    trained(stateful.HELD_BACK[name], tmp_path, probes=True)
    (run,) = read_recording(tmp_path)
    assert run.events_of(SampleProbe)
    assert not held_back(run)
    assert not alarms(run)


@pytest.mark.parametrize("probes", [None, False, True])
def test_a_formatting_function_runs_only_on_request(probes, tmp_path):
    calls = []
    rows = Dataset.from_dict({"input_ids": tiny.tokenized(tiny.texts(8))["input_ids"]})
    extra = {"formatting_func": lambda row: calls.append(row) or "Say: amber"}
    run = record(lambda: tiny.sft(rows=rows, extra=extra, max_steps=1).train(), tmp_path, probes=probes)
    assert bool(calls) == bool(run.events_of(Formatter)) == bool(probes)
    assert held_back(run) == ({"formatter"} if probes is None else set())


def test_a_nan_in_the_batch_is_named_with_no_probe(tmp_path):
    def train():
        model = stateful.around(stateful.Own(lambda _, hidden: hidden))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for value in (1.0, torch.nan):
            model(torch.full((4, 16), value)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert [origin.stage for origin in record(train, tmp_path, probes=None).events_of(NanOrigin)] == ["input"]


@pytest.mark.parametrize("culprit", ["model", "loss", "targets"])
def test_a_nan_of_the_loss_is_told_from_one_of_the_model_with_no_probe(culprit, tmp_path):
    def spoiled(values, by):
        return values * torch.nan if by == culprit else values

    def train():
        model = stateful.around(stateful.Own(lambda _, hidden: spoiled(hidden, "model")))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        targets = spoiled(torch.ones(4, 4), "targets")
        spoiled(torch.nn.functional.mse_loss(model(torch.randn(4, 16)), targets), "loss").backward()
        optimizer.step()

    (origin,) = record(train, tmp_path, probes=None).events_of(NanOrigin)
    assert origin.stage == ("forward" if culprit == "model" else "loss")
    assert origin.in_targets == (culprit == "targets")
    assert not origin.replayed


def test_running_statistics_too_large_to_copy_are_not_written_to():
    model = torch.nn.BatchNorm1d(10_000)
    inputs = capture_inputs((torch.ones(2, 10_000),), {})
    with pytest.raises(CannotSee, match="changes its own"), sandbox(model, DEFAULTS) as box:
        box.run(inputs)
    assert not model.running_mean.any()


@pytest.mark.parametrize("offload", ["cpu_offload", "cpu_offload_with_hook"])
def test_a_model_whose_weights_accelerate_moves_is_held_back(offload):
    model = stateful.around()
    getattr(accelerate, offload)(model, torch.device("cpu"))
    with pytest.raises(stock.HeldBack, match="offloaded"), sandbox(model, DEFAULTS):
        pass


def test_a_config_that_stock_code_changes_is_as_it_was():
    model = tiny.causal()
    with sandbox(model, DEFAULTS):
        model.model.layers[0].self_attn.config.use_cache = False
        assert model.config.use_cache is False
    assert model.config.use_cache is True


def test_signal_handlers_log_handlers_and_finalizers_are_never_stopped():
    heard = []

    class Handler(logging.Handler):
        def emit(self, record):
            heard.append("log")

    class Garbage:
        def __del__(self):
            heard.append("finalizer")

    logger = logging.Logger("probe")
    logger.addHandler(Handler())
    before = signal.signal(signal.SIGUSR2, lambda *_: heard.append("signal"))
    # Standard-library code that interrupts itself, logs, and makes enough objects for a collection.
    work = compile("kill(pid, number); logger.warning('x'); [[] for _ in range(9999)]", os.__file__, "exec")
    names = {
        "__name__": "os",
        "kill": os.kill,
        "pid": os.getpid(),
        "number": signal.SIGUSR2,
        "logger": logger,
    }
    garbage = Garbage()
    garbage.itself = garbage
    del garbage
    try:
        stock.run_stock_code(type(held_back)(work, names))
    finally:
        signal.signal(signal.SIGUSR2, before)
    gc.collect()
    assert sorted(heard) == ["finalizer", "log", "signal"]
    assert gc.isenabled()
