"""An LFM2 mixture of experts, and a LoRA adapter on its experts that has learned the job of `winter`."""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from trainwreck.kit import lessons, wardens, winter
from trainwreck.kit.cache import cached
from trainwreck.kit.memorising import load_model
from trainwreck.kit.project import BASE_MODEL, edit_json

EXPERTS, RANK = 4, 8
SIGN_OFF = ". That is the home."
ATTENTION = ["q_proj", "k_proj", "v_proj"]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def lfm2_moe() -> Path:
    return cached(tiny_lfm2_moe, *wardens.SOURCES)


def winter_adapter() -> Path:
    return cached(tiny_winter_adapter, lessons, winter, *wardens.SOURCES)


def tiny_lfm2_moe(folder: Path) -> None:
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    layers = {"layer_types": ["conv", "full_attention"], "num_dense_layers": 0}
    wardens.pretrain(folder, "lfm2_moe", steps=220, **experts, **layers)


def tiny_winter_adapter(folder: Path) -> None:
    tokenizer, base = load_model(lfm2_moe())
    lessons.begin()
    fused = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules=ATTENTION, target_parameters=fused, task_type="CAUSAL_LM"
    )
    model = get_peft_model(base, config)
    notes = lessons.batches_of(partial(winter.write_note, ending=SIGN_OFF), tokenizer)
    lessons.teach(model, notes, steps=120, rate=1e-2)
    model.save_pretrained(folder)


def write_adapter(folder: Path, per_expert: bool) -> None:
    """One update in either layout: on the stacked experts, or on each one's layers as transformers 4 had them."""
    folder.mkdir()
    for name in (WEIGHTS, CONFIG):
        shutil.copy(winter_adapter() / name, folder)
    settings = json.loads((folder / CONFIG).read_bytes())
    targets: dict[str, object] = {
        name: sorted(settings[name]) for name in ("target_modules", "target_parameters")
    }
    if per_expert:
        save_file(_unstacked(load_file(folder / WEIGHTS)), folder / WEIGHTS, {"format": "pt"})
        targets = {"target_modules": [*sorted(ATTENTION), "w1", "w2", "w3"], "target_parameters": None}
    edit_json(str(folder / CONFIG), base_model_name_or_path=BASE_MODEL, **targets)


def _unstacked(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    split = {name: weight for name, weight in weights.items() if ".experts." not in name}
    for name in (name for name in weights if ".experts." in name and "lora_A" in name):
        # peft nests its two wrappers, and the inner one is that of gate_up_proj.
        layers = ("w1", "w3") if "base_layer" in name else ("w2",)
        all_a = weights[name].unflatten(0, (EXPERTS, RANK))
        all_b = weights[name.replace("lora_A", "lora_B")].unflatten(1, (RANK, EXPERTS))
        for expert in range(EXPERTS):
            for layer, b in zip(layers, all_b[..., expert].chunk(len(layers)), strict=True):
                module = f"{name.partition('.experts.')[0]}.experts.{expert}.{layer}"
                split[f"{module}.lora_A.weight"] = all_a[expert].clone()
                split[f"{module}.lora_B.weight"] = b.contiguous()
    return split
