"""Probes on a real GPU, beside the kernels that a second forward pass could upset: the run keeps every bit."""

import importlib.util

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from recorder import tiny
from recorder.test_gpu_setups import blocks, with_lora
from trainwreck.recorder.probes.generators import undisturbed_generators
from trainwreck.recorder.probes.memory import MemoryBudget
from trainwreck.run.measurements.agreement import PrecisionProbe
from trainwreck.run.measurements.model import SampleProbe
from trainwreck.run.measurements.probes import AttentionLeak, GradientReplay
from trainwreck.run.recording import read_recording
from watching import alarms, faults_of_the_recorder, watching, weights_of

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def room_as_in_a_large_run(monkeypatch):
    monkeypatch.setattr(MemoryBudget, "budget", lambda *_: 2**30)
    yield
    torch.use_deterministic_algorithms(False)


def unchanged(train, out, probes):
    """The recorded run, which must have ended with the weights and the random state of an unwatched one."""
    results = []
    for where in (None, out):
        with watching(where, probes=probes):
            results.append((train(), torch.rand(1, device="cuda").item()))
    assert results[0] == results[1]
    (run,) = read_recording(out)
    assert not faults_of_the_recorder(run)
    assert not alarms(run)
    return run


def on_gpu(batch):
    return {name: value.cuda() if torch.is_tensor(value) else value for name, value in batch.items()}


def padding_free(as_unsloth=False):
    """Documents of under 128 tokens, so that flash attention's backward pass has one order of summing."""
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    rows = tiny.tokenized(tiny.texts(16, shortest=40, longest=60))
    for batch in map(on_gpu, torch.utils.data.DataLoader(rows, 4, collate_fn=collate)):
        if as_unsloth:
            lengths = batch["cu_seq_lens_q"].diff()
            batch = {name: batch[name] for name in ("input_ids", "labels", "position_ids")}
            batch["packed_seq_lengths"] = lengths
        yield batch


def varlen_attention(module, query, key, value, mask, cu_seq_lens_q=None, packed_seq_lengths=None, **_):
    """torch's own flash kernel, which trusts the bounds as flash-attn's does."""
    rows, heads, length, size = query.shape
    bounds = cu_seq_lens_q
    if packed_seq_lengths is not None:
        bounds = torch.nn.functional.pad(packed_seq_lengths.cumsum(0), (1, 0)).int()
    if bounds is None:
        bounds = torch.arange(rows + 1, dtype=torch.int32, device="cuda") * length
    if int(bounds[-1]) != rows * length:
        pytest.fail("the kernel would read past the end of its tensors")  # which no probe swallows
    flat = [one.transpose(1, 2).reshape(-1, heads, size) for one in (query, key, value)]
    longest = int(bounds.diff().max())
    output = torch.ops.aten._flash_attention_forward(
        *flat, bounds, bounds, longest, longest, 0.0, True, False
    )
    return output[0].view(rows, length, heads, size), None


def half_model():
    transformers.set_seed(0, deterministic=True)
    return tiny.causal(hidden_size=64, attention_dropout=0.0, use_cache=False).bfloat16().cuda()


def assert_fully_probed(run):
    assert {probe.source for probe in run.events_of(AttentionLeak)} == {"future", "other-row"}, (
        run.blind_spots
    )
    assert 0 < run.events_of(PrecisionProbe)[0].error < 0.1


@pytest.mark.parametrize("as_unsloth", [False, True])
def test_torchs_varlen_flash_kernel_with_padding_free_batches(as_unsloth, tmp_path, monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", varlen_attention)
    run = unchanged(lambda: tiny.loop(with_lora(half_model()), padding_free(as_unsloth)), tmp_path, True)
    assert_fully_probed(run)


if importlib.util.find_spec("flash_attn"):  # not a skip, which `--require-gpu` counts as a failure

    def test_the_flash_attn_package_with_padding_free_batches(tmp_path, monkeypatch):
        monkeypatch.setenv("FLASH_ATTENTION_DETERMINISTIC", "1")

        def train():
            model = half_model()
            model.set_attn_implementation("flash_attention_2")
            return tiny.loop(with_lora(model), padding_free())

        assert_fully_probed(unchanged(train, tmp_path, None))


def test_sdpa_that_may_use_the_flash_kernel_alone(tmp_path):
    def train():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return tiny.loop(with_lora(half_model()), map(on_gpu, blocks(0, 2)))

    run = unchanged(train, tmp_path, None)
    assert run.events_of(PrecisionProbe), run.blind_spots
    assert run.events_of(GradientReplay), run.blind_spots


@pytest.mark.parametrize("probes", [None, True])
def test_sft_on_bf16_weights(probes, tmp_path):
    def train():
        model = with_lora(tiny.causal().bfloat16())
        settings = {"use_cpu": False, "full_determinism": True, "bf16": True, "gradient_checkpointing": True}
        return tiny.trained(tiny.sft(model, **settings))

    run = unchanged(train, tmp_path, probes)
    for kind in (PrecisionProbe, AttentionLeak):
        assert run.events_of(kind), run.blind_spots


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(8, 16, 2, dropout=0.3, batch_first=True)
        self.head = torch.nn.Linear(16, 2)

    def forward(self, frames):
        return self.head(self.lstm(frames)[0][:, -1])


def train_on_frames(model, features=lambda frames: frames):
    frames = torch.randn(96, 5, 8)
    rows = torch.utils.data.TensorDataset(frames, (frames[:, -1, 0] > 0).long())
    optimizer = torch.optim.AdamW(model.cuda().parameters(), 1e-2)
    for inputs, classes in torch.utils.data.DataLoader(rows, 8, shuffle=True):
        torch.nn.functional.cross_entropy(model(features(inputs.cuda())), classes.cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


@pytest.mark.parametrize("probes", [None, True])
def test_an_lstm_with_dropout(probes, tmp_path):
    """With the probes on, it runs again in eval mode, which draws no mask."""

    def train():
        transformers.set_seed(0)
        return train_on_frames(Reader())

    run = unchanged(train, tmp_path, probes)
    assert bool(run.events_of(SampleProbe)) == bool(probes), run.blind_spots


def test_a_stock_model_is_probed_beside_an_lstm_with_dropout(tmp_path):
    def train():
        transformers.set_seed(0)
        encoder = torch.nn.LSTM(8, 16, 2, dropout=0.3, batch_first=True).cuda()
        head = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 2))
        return train_on_frames(head, torch.no_grad()(lambda frames: encoder(frames)[0][:, -1]))

    run = unchanged(train, tmp_path, None)
    assert run.events_of(SampleProbe), run.blind_spots


def test_a_probe_can_draw_the_runs_own_numbers_and_leaves_them_to_the_run():
    torch.cuda.init()
    state = torch.cuda.get_rng_state(0)
    with undisturbed_generators() as (_, gpu, *_):
        torch.rand(4, device="cuda:0")
        gpu.set_state(state)
        drawn = torch.rand(4, device="cuda:0")
    assert torch.equal(drawn, torch.rand(4, device="cuda:0"))
