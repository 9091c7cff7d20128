"""Probes beside what GPU libraries do, imitated on a CPU. `test_probes_on_gpu.py` has the real kernels."""

import gc
import types
import weakref

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from recorder import emulated, tiny
from recorder.test_gpu_setups import blocks, with_lora
from trainwreck.detectors.causes.data import input_ignored
from trainwreck.detectors.judge import judge
from trainwreck.recorder.loop.forward_call import capture_inputs
from trainwreck.recorder.probes import generators, pieces, stock
from trainwreck.recorder.probes.memory import MemoryBudget
from trainwreck.recorder.probes.nan_trace import first_bad_weight
from trainwreck.recorder.tensors import saved_tensors
from trainwreck.run.measurements.agreement import InputEffect, PrecisionProbe
from trainwreck.run.measurements.probes import AttentionLeak, GradientReplay
from trainwreck.run.records.gradients import GradientSample, NanOrigin
from watching import alarms, record


@pytest.fixture(autouse=True)
def room_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(MemoryBudget, "budget", lambda *_: 2**30)


def lengths_of(rows):
    return torch.tensor([len(row["input_ids"]) for row in rows], dtype=torch.int32)


DESCRIPTIONS = {
    "packed_seq_lengths": (lengths_of, sum),
    "cu_seq_lens_q": (lambda rows: torch.nn.functional.pad(lengths_of(rows).cumsum(0), (1, 0)), max),
    "cu_seqlens": (lambda rows: torch.nn.functional.pad(lengths_of(rows).cumsum(0), (1, 0)), max),
    "document_lengths": (lambda rows: lengths_of(rows).tolist(), sum),
}


@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_a_varlen_kernel_is_never_told_of_more_tokens_than_it_gets(name, tmp_path, monkeypatch):
    (describe, total), seen = DESCRIPTIONS[name], set()

    def attention(module, query, key, value, mask, **kwargs):
        if name in kwargs:
            seen.add((len(query) * query.shape[2], int(total(kwargs[name]))))
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)

    def collate(rows):
        return {**transformers.DataCollatorWithFlattening()(rows), name: describe(rows)}

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", attention)
    batches = torch.utils.data.DataLoader(tiny.tokenized(tiny.texts(4, 0, 40, 60)), 4, collate_fn=collate)
    run = record(lambda: tiny.loop(tiny.causal(use_cache=False), batches), tmp_path)
    assert all(held == told for held, told in seen)
    is_understood = name in ("packed_seq_lengths", "cu_seq_lens_q")
    assert len(seen) == (2 if is_understood else 1)  # whole, and cut
    assert bool(run.events_of(AttentionLeak)) == is_understood


def test_bounds_that_span_several_rows_keep_the_batch_whole():
    ids = torch.ones(2, 6, dtype=torch.int64)
    inputs = capture_inputs((), {"input_ids": ids, "cu_seq_lens_q": torch.tensor([0, 12])})
    assert pieces.row_count(inputs) is None
    assert not pieces.can_shorten(inputs)


def test_a_gpus_default_generator_is_never_set(monkeypatch):
    gpu = emulated.GpuGenerator(0, monkeypatch)
    original = gpu.state
    with generators.undisturbed_generators() as (_, handle):
        assert handle is gpu.state is not original
    assert gpu.state is original


@pytest.mark.parametrize(("dropout", "on_gpu"), [(0.3, True), (0.0, True), (0.3, False)])
def test_an_rnn_is_held_back_where_cudnn_draws_its_dropout(dropout, on_gpu):
    layer = torch.nn.LSTM(4, 4, 2, dropout=dropout)
    layer.parameters = lambda: [types.SimpleNamespace(is_cuda=on_gpu)]
    if dropout and on_gpu:
        with pytest.raises(stock.HeldBack, match="cuDNN"):
            stock.require_stock([layer], False)
    else:
        stock.require_stock([layer], False)


def test_a_global_scratch_buffer_does_not_stop_the_probes_of_check(tmp_path):
    scratch, model = torch.zeros(64), with_lora(tiny.causal())
    mlp = model.base_model.model.model.layers[0].mlp
    plain = mlp.forward
    mlp.forward = lambda hidden: plain(hidden * scratch[:32].fill_(1).clone())
    run = record(lambda: tiny.loop(model, blocks(0, 2, count=3)), tmp_path)
    assert run.events_of(AttentionLeak)
    assert run.events_of(GradientReplay)
    assert not run.blind_spots


def test_sft_on_bf16_weights_is_probed_by_default(tmp_path):
    def train():
        tiny.sft(with_lora(tiny.causal().bfloat16()), bf16=True, max_steps=2).train()

    run = record(train, tmp_path, probes=None)
    assert 0 < run.events_of(PrecisionProbe)[0].error < 0.05
    assert run.events_of(AttentionLeak)
    assert not alarms(run)


@torch.library.custom_op("trainwreck_tests::half_only", mutates_args=())
def half_only(hidden: torch.Tensor) -> torch.Tensor:
    if hidden.dtype != torch.bfloat16:
        raise RuntimeError("only bf16 is supported")
    return hidden.clone()


half_only.register_autograd(lambda _, gradient: gradient)


def test_a_kernel_for_half_precision_alone_stays_in_it(tmp_path):
    model = tiny.Bigram(lambda hidden: half_only(hidden)).bfloat16()
    run = record(lambda: tiny.loop(model, blocks(0, 2, count=1)), tmp_path)
    assert 0 < run.events_of(PrecisionProbe)[0].error < 0.05


@pytest.mark.parametrize("bf16", [False, True])
def test_autocast_inside_forward_is_not_taken_for_exact(bf16, tmp_path):
    run = record(lambda: tiny.trainer(bf16=bf16, max_steps=1).train(), tmp_path, probes=None)
    assert [probe.exact for probe in run.events_of(AttentionLeak)] == [not bf16]


def test_a_backward_kernel_that_writes_over_its_gradient_is_named(tmp_path):
    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(_, hidden):
            return hidden.clone()

        @staticmethod
        def backward(_, gradient):
            return gradient.fill_(torch.nan)

    model = tiny.Bigram(lambda hidden: InPlace.apply(hidden))
    run = record(lambda: tiny.loop(model, blocks(0, 2, count=1)), tmp_path)
    assert run.events_of(NanOrigin)[0].operation == "InPlaceBackward"


def test_packed_bits_that_read_as_nan_are_no_bad_weight():
    import bitsandbytes

    torch.manual_seed(0)
    layer = bitsandbytes.nn.Linear4bit(256, 256, quant_type="nf4", quant_storage=torch.bfloat16).to("cpu")
    assert not layer.weight.data.isfinite().all()
    assert first_bad_weight(list(layer.named_parameters())) is None


@pytest.mark.parametrize(
    ("share", "noise", "outcome"), [(0, 1e-7, "findings"), (1, 1e-7, "passed"), (0, 0.1, "not_checked")]
)
def test_the_noise_of_atomic_sums_is_no_effect_of_an_image(share, noise, outcome, tmp_path):
    order = torch.Generator().manual_seed(0)

    class Captioner(tiny.Bigram):
        def forward(self, input_ids, labels, pixel_values):
            output = super().forward(input_ids, labels)
            jitter = noise * torch.randn(output["logits"].shape, generator=order)
            return output | {"logits": output["logits"] + jitter + share * pixel_values.mean()}

    batches = [batch | {"pixel_values": torch.rand(2, 3, 4, 4)} for batch in blocks(0, 2, count=12)]
    run = record(lambda: tiny.loop(Captioner(), batches), tmp_path)
    judged = judge(run, 0, [input_ignored.check])
    assert ("findings" if judged.findings else "passed" if judged.passed else "not_checked") == outcome
    assert all(event.noise > 0 for event in run.events_of(InputEffect))


def test_with_no_probes_an_image_is_not_checked_and_the_model_is_let_go(tmp_path):
    class Captioner(tiny.Bigram):
        def forward(self, input_ids, labels, pixel_values):
            return super().forward(input_ids, labels)

    def train():
        model = Captioner()
        weights.extend(map(weakref.ref, model.parameters()))
        tiny.loop(
            model, [batch | {"pixel_values": torch.rand(2, 3, 4, 4)} for batch in blocks(0, 2, count=8)]
        )

    weights = []
    run = record(train, tmp_path, probes=False)
    assert "switched off" in run.blind_spots["input-effect"]
    gc.collect()
    assert weights and all(weight() is None for weight in weights)


def test_a_second_look_that_cannot_be_replayed_is_the_last(tmp_path):
    calls = iter(range(1, 100))

    def between(hidden):
        call = next(calls)
        if call == 4:  # step 3's replay
            raise ValueError
        return hidden.flip(-1) if call == 2 else hidden  # step 2's

    def train():
        model = tiny.Bigram(lambda hidden: between(hidden) if torch.is_grad_enabled() else hidden)
        tiny.loop(model, blocks(0, 2, count=6))

    run = record(train, tmp_path)
    assert "ValueError" in run.blind_spots["gradient-replay"]
    assert [sample.step for sample in run.events_of(GradientSample)] == [2, 3]


def test_a_tensor_saved_through_hooks_is_known_by_its_place_where_torch_does_not_tell(monkeypatch):
    monkeypatch.setattr(saved_tensors, "TELLS_ITS_HOOKS", False)
    monkeypatch.setattr(saved_tensors, "_hooks", saved_tensors._Hooks())
    weight = torch.ones(2, requires_grad=True)
    unheard = weight.sin()
    saved_tensors.note_a_forward_pass()
    before = weight.sin()
    saved_tensors.hooks_entered()
    saved_tensors.hooks_entered()
    saved_tensors.hooks_left()
    inside = weight.sin()
    saved_tensors.hooks_left()
    made = [unheard, before, inside, weight.sin()]
    assert [saved_tensors.read(one.grad_fn, "self") is not None for one in made] == [False, True, False, True]
