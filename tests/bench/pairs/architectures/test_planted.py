"""Each check passes a sound model, and fails on a bug that is planted in the real library."""

import functools

import pytest
import torch
from peft import PeftModel
from peft.tuners.lora import layer as lora
from transformers import AutoConfig, Trainer
from transformers.models.llama import modeling_llama as llama
from trl import SFTTrainer

from trainwreck.bench.pairs.architectures.catalogue import PROPERTIES, properties_of
from trainwreck.bench.pairs.architectures.causes import causes_of
from trainwreck.bench.pairs.architectures.result import ArchitectureResult
from trainwreck.bench.pairs.architectures.testing import checked
from trainwreck.bench.pairs.architectures.tiny.building import build

MODEL, MLP = llama.LlamaForCausalLM, llama.LlamaMLP


def tiny(model_type, head="causal-lm", **fields):
    return build(AutoConfig.for_model(model_type, **fields), head, is_default=not fields)


def dropping(*names):
    return lambda real, *args, **kwargs: real(*args, **kwargs | dict.fromkeys(names))


def peeks(real, self, x):
    return real(self, x + 0.01 * x.roll(-1, 1))


def shifts_twice(real, self, labels=None, **inputs):
    early = None if labels is None else torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return real(self, labels=early, **inputs)


def turns_new_tokens_wrongly(real, self, x, position_ids):
    return real(self, x, position_ids * 0 if x.shape[1] == 1 else position_ids)


def needs_the_cache(real, self, **inputs):
    output = real(self, **inputs)
    output.logits = output.logits * (1 if inputs.get("use_cache") else 1.01)
    return output


def cut_when_checkpointed(real, self, x):
    return real(self, x.detach() if torch._C._autograd._top_saved_tensors_default_hooks(True) else x)


def resets_the_norm(real, *args, **kwargs):
    model = real(*args, **kwargs)
    model.model.norm.weight.data.fill_(1)
    return model


def forgets_the_adapter(real, folder):
    return real("base")


def saves_zeros_if_wrapped(real, self, *args, **kwargs):
    for name, weight in self.named_parameters():
        if "_checkpoint_wrapped_module" in name:
            weight.data.zero_()
    return real(self, *args, **kwargs)


def cut_when_frozen(real, self, *_):
    real(self, {"use_reentrant": True})
    self.disable_input_require_grads()


def skips(real, *args, **kwargs):
    return None


def one_percent_more(real, *args, **kwargs):
    return real(*args, **kwargs) * 1.01


# The property, the function that is replaced, its replacement, and the evidence that must be given.
PLANTED = [
    ("future", MLP, "forward", peeks, "later tokens reach LlamaMLP"),
    ("own-loss", MODEL, "forward", shifts_twice, "the labels are shifted twice"),
    (
        "padding",
        llama,
        "create_causal_mask",
        dropping("attention_mask"),
        "left padding is read",
    ),
    (
        "packed",
        llama,
        "create_causal_mask",
        dropping("position_ids"),
        "the earlier row reaches LlamaAttention",
    ),
    ("cache", MODEL, "forward", needs_the_cache, "use_cache changes"),
    (
        "cache",
        llama.LlamaRotaryEmbedding,
        "forward",
        turns_new_tokens_wrongly,
        "generate differs from the second new token on",
    ),
    ("checkpointing", MLP, "forward", cut_when_checkpointed, "use_reentrant=False gives"),
    (
        "attention",
        llama,
        "eager_attention_forward",
        lambda real, *args, **kwargs: real(*args, **kwargs | {"scaling": 1.0}),
        "without padding",
    ),
    (
        "gradients",
        MLP,
        "forward",
        lambda real, self, x: real(self, x).detach(),
        "no gradient for layers.post_attention_layernorm, mlp.down_proj",
    ),
    ("trainer-loss", Trainer, "compute_loss", one_percent_more, "the gradient is scaled"),
    ("accumulation", MODEL, "forward", dropping("num_items_in_batch"), "the micro-batches' means are summed"),
    ("reloaded", MODEL, "from_pretrained", resets_the_norm, "other weights in model.norm"),
    ("resumed", Trainer, "_load_from_checkpoint", skips, "weights are not restored"),
    ("resumed", Trainer, "_load_optimizer_and_scheduler", skips, "it differs even where"),
    ("fused-loss", SFTTrainer, "compute_loss", one_percent_more, "the loss is of other logits"),
    ("adapter", lora.Linear, "get_delta_weight", one_percent_more, "LoRA differs once merged"),
    ("adapter", MODEL, "from_pretrained", forgets_the_adapter, "LoRA differs once reloaded by"),
    ("adapter", PeftModel, "save_pretrained", saves_zeros_if_wrapped, "LoRA differs once saved inside"),
    ("checkpointing", MODEL, "gradient_checkpointing_enable", cut_when_frozen, "a frozen embedding cuts"),
    ("embedding-adapter", lora.Embedding, "get_delta_weight", one_percent_more, "LoRA differs once merged"),
]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def sound():
    return tiny("llama")


@pytest.mark.parametrize("name", PROPERTIES)
def test_a_sound_model_passes_well_within_its_noise(sound, name):
    found = checked(sound, name)
    assert found["verdict"] == "same", found
    assert found["noise"] < 1e-5
    assert found["noise"] > 0 or name in (
        "own-loss",
        "fused-loss",
        "gradients",
    )  # one number may round the same
    assert name in {planted[0] for planted in PLANTED}


@pytest.mark.parametrize(
    ("name", "owner", "function", "bug", "evidence"), PLANTED, ids=[one[0] for one in PLANTED]
)
def test_a_planted_bug_is_found(sound, monkeypatch, name, owner, function, bug, evidence):
    real = getattr(owner, function)
    monkeypatch.setattr(
        owner, function, functools.wraps(real)(lambda *args, **kwargs: bug(real, *args, **kwargs))
    )
    found = checked(sound.copy(), name)
    assert found["verdict"] == "differs", found
    assert found["detail"].startswith(evidence)
    result = ArchitectureResult(model_type="llama", head="causal-lm", property=name, **found)
    assert not any(cause.by_design for cause in causes_of(result))


def test_one_leak_does_not_hide_another(sound, monkeypatch):
    mask, mlp = llama.create_causal_mask, MLP.forward
    monkeypatch.setattr(llama, "create_causal_mask", lambda **kwargs: mask(**kwargs | {"position_ids": None}))
    monkeypatch.setattr(MLP, "forward", lambda self, x: mlp(self, x.cumsum(1)))
    assert checked(sound, "packed")["detail"] == "the earlier row reaches LlamaAttention, LlamaMLP"


def test_a_random_model_is_neither_passed_nor_accused(sound, monkeypatch):
    monkeypatch.setattr(MLP, "forward", lambda self, x: x + torch.randn_like(x))
    assert checked(sound, "future")["verdict"] == "unsupported"


@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        ("t5", "seq2seq-lm"),
        ("llava", "image-text-to-text"),
        ("bert", "sequence-classification"),
        ("bert", "token-classification"),
    ],
)
def test_each_head_notices_a_lost_mask(monkeypatch, model_type, head):
    subject = tiny(model_type, head)
    assert bool(subject.rows[0].image) == (head == "image-text-to-text")
    for name in {"future", "own-loss", "padding", "cache"} & set(properties_of(head)):
        assert checked(subject, name)["verdict"] == "same", name
    subject.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    assert checked(subject, "padding")["verdict"] == "differs"


@pytest.mark.parametrize("model_type", ["pix2struct", "kosmos-2", "molmo2", "deepseek_vl_hybrid"])
def test_an_unusual_form_of_image_reaches_the_vision_encoder(model_type):
    subject = tiny(model_type, "image-text-to-text")
    gradients = subject.gradients(subject.batch())
    assert any(one.any() for name, one in gradients.items() if "patch" in name)


def test_a_wrong_order_of_ties_is_found(monkeypatch):
    """As in transformers 5.0 to 5.17, where the head came first."""
    subject = tiny("t5", "seq2seq-lm")
    assert checked(subject, "reloaded")["verdict"] == "same"
    ties = type(subject.model)._tied_weights_keys
    monkeypatch.setattr(type(subject.model), "_tied_weights_keys", dict(reversed(ties.items())) | ties)
    assert checked(subject, "reloaded")["detail"].startswith("a file with a head of its own")


def test_a_tiny_model_keeps_what_is_special():
    hybrid = tiny("qwen3_next").model.config
    assert set(hybrid.layer_types) == {"linear_attention", "full_attention"}
    assert hybrid.num_experts > hybrid.num_experts_per_tok > 1
    assert hybrid.num_key_value_heads < hybrid.num_attention_heads
    gemma = tiny("gemma4_text")
    assert gemma.model.config.num_kv_shared_layers > 0
    assert gemma.model.config.sliding_window < len(gemma.rows[0].ids)
    assert gemma.model.lm_head.weight is gemma.model.get_input_embeddings().weight
    assert tiny("granite", logits_scaling=8.0).model.config.logits_scaling == 8
