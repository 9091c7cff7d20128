"""What the recorder never does: end a run, grow without bound, or keep text that it was told not to."""

import contextlib
import copy
import gc
import io
import pickle
import resource
import signal
import weakref

import pytest
import torch
from datasets import Dataset

import trainwreck
from detectors.causes import parts
from recorder import tiny
from trainwreck.detectors.judge import judge
from trainwreck.recorder.loop import run_recorder
from trainwreck.recorder.records.data.classes import ClassesObserver
from trainwreck.run import format
from trainwreck.run.recording import read_recording
from trainwreck.run.records.gradients import GradientSample
from watching import alarms, faults_of_the_recorder, on_ranks, record, watching


def test_a_fault_in_a_hook_costs_one_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run_recorder, "gradient_norms", lambda *_: 1 / 0)
    monkeypatch.delenv("TRAINWRECK_STRICT")
    with watching(tmp_path):
        watched = tiny.loop()
    assert watched == tiny.loop()
    assert capsys.readouterr().err.count("trainwreck: warning") == 1
    diagnosis = trainwreck.diagnose(tmp_path)
    assert diagnosis.runs[0].last_step == 10
    assert "recorder:gradients" in [entry.detector for entry in diagnosis.not_checked]


def test_an_observer_that_also_fails_to_clean_up_takes_no_other_part_with_it(tmp_path, monkeypatch):
    for hook in ("before_backward", "end"):
        monkeypatch.setattr(ClassesObserver, hook, lambda *_: 1 / 0)
    monkeypatch.delenv("TRAINWRECK_STRICT")
    with watching(tmp_path):
        tiny.loop()
    (run,) = read_recording(tmp_path)
    assert run.last_step == 10
    assert list(faults_of_the_recorder(run)) == ["target-classes"]


def test_a_full_disk_costs_one_warning_and_the_run_is_not_clean(tmp_path):
    def train():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with contextlib.redirect_stderr(io.StringIO()) as said:
            return tiny.loop(tiny.Bigram(), tiny.loader(tiny.texts(200))), said.getvalue()

    ((weights, said),) = on_ranks(train, tmp_path, ranks=1)
    assert weights == tiny.loop(tiny.Bigram(), tiny.loader(tiny.texts(200)))
    assert said.count("trainwreck: warning") == 1
    diagnosis = trainwreck.diagnose(tmp_path)
    assert diagnosis.verdict == "undecided"
    assert any("Recording stopped" in entry.reason for entry in diagnosis.not_checked)


def test_batches_stay_under_the_cap_and_the_suspect_one_is_kept(tmp_path):
    rows = tiny.texts(1200)
    rows[401] = "QXZ9+/" * 8
    run = record(
        lambda: tiny.loop(tiny.Bigram(), tiny.loader(rows, shuffle=False), 3e-2), tmp_path, keep_mb=0.04
    )
    assert sum(path.stat().st_size for path in tmp_path.glob("*.batches/*")) <= 0.04 * 2**20
    assert {1, 101, 300} <= set(run.batches.steps())
    assert len(run.batches.steps()) < 60


def test_no_text_keeps_rows_and_figures_only(tmp_path):
    rows = Dataset.from_dict({"words": tiny.texts(16)}).map(lambda row: tiny.tokenizer()(row["words"]))
    extra = {"formatting_func": lambda row: f"List: {row['words']}"}
    run = record(lambda: tiny.sft(rows=rows, extra=extra, max_steps=3).train(), tmp_path, text=False)
    samples = run.batches.samples(2)
    assert len(samples) == 4
    assert all(s.row is not None and s.loss and s.text is None and not s.tokens for s in samples)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not [word for word in tiny.WORDS if word.encode() in stored]


def test_the_model_carries_nothing_of_ours_and_is_not_kept_alive(tmp_path):
    with watching(tmp_path):
        model = tiny.causal()
        tiny.loop(model)
        assert b"trainwreck" not in pickle.dumps(copy.deepcopy(model))
        alive = weakref.ref(model.lm_head.weight)
        del model
        gc.collect()
        assert alive() is None


def test_a_probe_does_not_call_the_scripts_hooks(tmp_path):
    model, calls = tiny.causal(), []
    model.register_forward_pre_hook(lambda *_: calls.append("before"))
    model.lm_head.register_forward_hook(lambda *_: calls.append("after"))
    run = record(lambda: tiny.loop(model), tmp_path)
    assert calls == ["before", "after"] * 10
    assert run.events_of(GradientSample)[0].applied


def test_several_trainers_and_a_resumed_one_are_runs_of_their_own(tmp_path):
    saving = {"output_dir": str(tmp_path / "out"), "save_strategy": "steps", "save_steps": 3, "max_steps": 5}
    with watching(tmp_path / "recording"):
        tiny.trainer(**saving).train()
        tiny.trainer(**saving).train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-3"))
        tiny.loop(tiny.causal("gpt2"), tiny.loader(tiny.texts(8)))
    whole, resumed, other = read_recording(tmp_path / "recording")
    assert [run.curve("loss").steps.tolist() for run in (resumed, other)] == [[4, 5], [1, 2]]
    assert {s.row for s in resumed.batches.samples(4)} == {s.row for s in whole.batches.samples(4)}
    assert trainwreck.diagnose(tmp_path / "recording").verdict == "clean"


def test_one_line_watches_a_trainer_that_is_already_built(tmp_path):
    rows = Dataset.from_dict({"text": tiny.texts(64)})
    made = tiny.sft(rows=rows, packing=True, max_length=64, max_steps=3)
    trainwreck.watch(made, out=tmp_path)
    made.train()
    tiny.loop()  # not this trainer's, and so not recorded
    (run,) = read_recording(tmp_path)
    assert len(run.batches.samples(2)) > 4
    assert all(sample.text == rows[sample.row]["text"] + "</s>" for sample in run.batches.samples(2))


def test_a_with_block_watches_a_plain_loop_and_speaks(tmp_path, capsys):
    model = tiny.causal()
    optimizer = torch.optim.AdamW(model.parameters())
    with trainwreck.watch(model, optimizer, out=tmp_path) as recording:
        for batch in tiny.loader():
            model(**batch).loss.backward()
            optimizer.step()
    assert capsys.readouterr().err.count("error  gradient-mismatch") == 1
    assert trainwreck.diagnose(recording).runs[0].last_step == 10


def test_watch_refuses_what_it_cannot_watch(tmp_path):
    with pytest.raises(trainwreck.InputError, match="takes a Trainer or a torch module"):
        trainwreck.watch("train.py", out=tmp_path)


@pytest.mark.parametrize("of_tokens", [False, True])
def test_of_a_very_large_batch_the_first_samples_are_kept(of_tokens, tmp_path):
    size = format.MAX_SEQUENCES + 1
    ids, classes = parts.sentences(3 * size)
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(parts.WORDS, 4)) if of_tokens else parts.mlp()
    inputs = ids if of_tokens else torch.randn(3 * size, parts.FEATURES)
    run = record(lambda: parts.train(model, parts.batches((inputs, classes), size, shuffle=False)), tmp_path)
    kept = sorted(run.batches.samples(2), key=lambda one: one.row)
    assert [one.row for one in kept] == list(range(size, size + format.FIRST_SEQUENCES))
    assert [one.answers["label"] for one in kept] == classes[size : size + len(kept)].tolist()
    assert all(one.loss > 0 for one in kept) and not alarms(run)


def test_an_inner_loop_is_followed_lightly_and_one_that_is_cut_off_is_not_clean(tmp_path, monkeypatch):
    monkeypatch.setattr("trainwreck.recorder.loop.runs.SHORT_RUNS", 3)
    monkeypatch.setattr("trainwreck.recorder.loop.runs.MAX_RUNS", 5)
    model = parts.mlp()
    with watching(tmp_path):
        for _ in range(6):
            parts.train(model, parts.batches(parts.points(48)))
    runs = read_recording(tmp_path)
    assert [run.last_step for run in runs] == [3] * 5
    assert ["no-gradient" in judge(run).passed for run in runs] == [True] * 3 + [False] * 2
    assert "only the first 5 runs" in runs[-1].blind_spots["steps"]
    assert trainwreck.diagnose(tmp_path).verdict == "undecided"
