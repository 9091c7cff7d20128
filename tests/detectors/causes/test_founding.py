"""The founding causes, each on a script and an architecture that no case uses."""

import math
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import trl
from datasets import Dataset

from recorder import tiny
from trainwreck.analysis.suspect_steps import suspect_steps
from trainwreck.detectors.judge import judge
from trainwreck.run.measurements.data import Formatter
from trainwreck.run.recording import read_recording
from watching import alarms, on_ranks, record, watching


def first_cause(run, name):
    found = next(iter(alarms(run).values()))
    assert found.detector == name
    return found


def junk(seed):
    return "".join(random.Random(seed).choices("QWXZ0123456789+/=", k=30))


def test_one_junk_row_that_the_mean_hides(tmp_path):
    model = tiny.causal("opt")
    tiny.loop(model, tiny.loader(tiny.texts(160, seed=1)), rate=1e-2)
    rows = tiny.texts(320, seed=2, shortest=16, longest=30)
    rows[211] = junk(0)
    batches = torch.utils.data.DataLoader(tiny.tokenized(rows), 32, collate_fn=tiny.loader().collate_fn)
    run = record(lambda: tiny.loop(model, batches, rate=1e-4), tmp_path)
    assert "spike" not in alarms(run)
    found = first_cause(run, "outlier-samples")
    assert (found.step, found.evidence["rows"]) == (7, [211])
    assert suspect_steps(run, 1) == [7]
    assert run.batches.samples(7)[0].text == junk(0) + "</s>"
    # Among two tokens, these losses would be worse than a guess on every row, and then no row is to blame.
    assert "outlier-samples" not in alarms(replace(run, settings={**run.settings, "vocab_size": 2}))


def test_a_batch_with_no_label_under_a_log_that_says_zero(tmp_path):
    rows = tiny.tokenized(tiny.texts(9)).map(
        lambda row, index: {"labels": [-100] * len(row["labels"]) if index == 5 else row["labels"]},
        with_indices=True,
    )
    run = record(
        lambda: tiny.trainer(tiny.causal("phi"), rows, per_device_train_batch_size=1).train(), tmp_path
    )
    found = first_cause(run, "no-supervised-tokens")
    assert (found.evidence["rows"], found.evidence["logged_loss"]) == ([5], 0.0)


def test_fp16_overflow_names_the_module_and_the_skipped_steps(tmp_path):
    model = tiny.causal("opt")
    with torch.no_grad():
        model.model.decoder.layers[1].fc1.weight *= 3000
        model.model.decoder.layers[1].fc2.weight *= 3000

    def train():
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
        for batch in tiny.loader(tiny.texts(12)):
            with torch.autocast("cpu", torch.float16):
                loss = model(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    found = first_cause(record(train, tmp_path), "fp16-overflow")
    assert (found.evidence["module"], found.evidence["skipped_share"]) == ("model.decoder.layers.1.fc2", 1)


class Trap(torch.nn.Module):
    """Goes wrong, in one pass or the other, on the batch that is a given number of tokens wide."""

    def __init__(self, inner, in_pass):
        super().__init__()
        self.inner, self.in_pass = inner, in_pass

    def forward(self, hidden):
        out = self.inner(hidden)
        if hidden.shape[1] < 40:
            return out
        return out + (
            (-1 - out.abs()).log() if self.in_pass == "forward" else (out - out.detach()).abs().sqrt()
        )


@pytest.mark.parametrize("in_pass", ["forward", "backward"])
def test_a_nan_is_traced_although_clipping_spreads_it(in_pass, tmp_path):
    model = tiny.causal("phi")
    model.model.layers[1].mlp = Trap(model.model.layers[1].mlp, in_pass)
    rows = tiny.texts(32)
    rows[13] = tiny.texts(1, shortest=50, longest=50)[0]
    run = record(lambda: tiny.trainer(model, tiny.tokenized(rows), max_steps=8).train(), tmp_path)
    found = first_cause(run, "nan-origin")
    assert (found.evidence["pass"], found.evidence["module"]) == (in_pass, "model.layers.1.mlp")
    assert 13 in found.evidence["rows"]
    assert 13 in [sample.row for sample in run.batches.samples(found.step)]


def test_a_nan_that_does_not_come_again_is_still_placed(tmp_path):
    model, calls = tiny.causal("qwen2"), iter(range(1, 100))
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out / 0 if next(calls) == 4 else out)
    found = first_cause(record(lambda: tiny.loop(model), tmp_path), "nan-origin")
    assert (found.step, found.evidence["pass"]) == (4, "forward")
    assert found.evidence["after"] == "model.layers.0.mlp.down_proj"


def test_a_rate_that_wrecks_the_model_in_one_step(tmp_path):
    run = record(lambda: tiny.loop(batches=tiny.loader(tiny.texts(160)), rate=3), tmp_path)
    assert alarms(run)["divergence"].step <= 3


def test_a_nan_that_the_update_makes(tmp_path):
    model = tiny.causal("qwen2")

    def train():
        optimizer = torch.optim.Adam(model.parameters(), eps=0)  # 0/0 for the rows of unused tokens
        for batch in tiny.loader(tiny.texts(12)):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    found = first_cause(record(train, tmp_path), "nan-origin")
    assert (found.step, found.evidence["pass"]) == (1, "update")


def test_oversized_logits(tmp_path):
    model = tiny.causal("gpt2")
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=4)
    found = first_cause(
        record(lambda: tiny.loop(model, tiny.loader(tiny.texts(8))), tmp_path), "oversized-logits"
    )
    assert found.evidence["tied"]
    assert found.evidence["loss"] > 5 * math.log(384)


def test_gradients_that_are_never_zeroed(tmp_path):
    def train():
        model = tiny.causal("gpt2")
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for batch in tiny.loader():
            model(**batch).loss.backward()
            optimizer.step()

    assert first_cause(record(train, tmp_path), "gradient-mismatch").step == 2


def test_clipping_by_value_is_no_mismatch(tmp_path):
    model = tiny.causal("gpt2")
    clip = lambda _: torch.nn.utils.clip_grad_value_(model.parameters(), 1e-4)  # noqa: E731
    assert "gradient-mismatch" in judge(record(lambda: tiny.loop(model, before_update=clip), tmp_path)).passed


@pytest.mark.parametrize("pretokenized", [True, False])
def test_a_formatter_that_never_runs(pretokenized, tmp_path):
    rows = Dataset.from_dict({"words": tiny.texts(16)})
    if pretokenized:
        rows = rows.map(lambda row: tiny.tokenizer()(row["words"] + "</s>"))
    extra = {"formatting_func": lambda row: f"List: {row['words']} Done."}
    run = record(lambda: tiny.sft(tiny.causal("qwen2"), rows, extra, max_steps=2).train(), tmp_path)
    assert list(alarms(run)) == ["formatter-skipped"] * pretokenized


@pytest.mark.parametrize("reordered", [False, True])
def test_a_trainer_that_formats_tokenized_rows_anew_has_not_skipped_the_formatter(reordered, tmp_path):
    class AsOfOld(trl.SFTTrainer):
        def _prepare_dataset(self, dataset, tokenizer, args, packing, formatting_func, dataset_name):
            raw = dataset.select_columns("words").shuffle(0) if reordered else dataset.select_columns("words")
            return super()._prepare_dataset(raw, tokenizer, args, packing, formatting_func, dataset_name)

    rows = Dataset.from_dict({"words": tiny.texts(64)}).map(lambda row: tiny.tokenizer()(row["words"]))
    extra = {"formatting_func": lambda row: f"List: {row['words']} Done."}
    with mock.patch.object(trl, "SFTTrainer", AsOfOld):
        run = record(lambda: tiny.sft(tiny.causal("qwen2"), rows, extra, max_steps=2).train(), tmp_path)
    assert run.events_of(Formatter)[0].pretokenized and not alarms(run)


def test_replicas_that_stop_sharing_their_gradients(tmp_path):
    def train():
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(tiny.causal("gpt2"))

        def stop_syncing(step):
            model.require_backward_grad_sync = step < 4

        tiny.loop(
            model, tiny.loader(tiny.texts(32, seed=torch.distributed.get_rank())), before_update=stop_syncing
        )

    on_ranks(train, tmp_path)
    found = first_cause(read_recording(tmp_path)[0], "replica-drift")
    assert (found.step, found.rank) == (5, 1)


def test_a_stale_state_dict_is_not_the_trained_model(tmp_path):
    with watching(tmp_path / "recording"):
        model = tiny.causal("phi")
        stale = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        tiny.loop(model, tiny.loader(tiny.texts(8)))
        model.save_pretrained(tmp_path / "saved", state_dict=stale)
    first_cause(read_recording(tmp_path / "recording")[0], "save-mismatch")
