"""Hears a LoRA adapter being merged, and measures how much of it reached the weights."""

import math
from typing import Any, TypeAlias

import torch

from trainwreck.recorder.loading.origins import adapted_bases
from trainwreck.recorder.loop.trained_model import is_sharded
from trainwreck.recorder.probes.stock import is_a_librarys
from trainwreck.recorder.process.guard import CannotSee
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.recorder.records.state.moments import note_the_state
from trainwreck.recorder.tensors.measures import spread_out
from trainwreck.run.measurements.weights import Merge

LAYERS, ROWS = 6, 128
_QUANTIZED = {"Params4bit": "4-bit", "Int8Params": "8-bit"}
Unmerged: TypeAlias = dict[
    torch.nn.Module, tuple[torch.Tensor, list[str]]
]  # rows, and adapters merged so far


def merge(recorder: Recorder, call: Arguments) -> Listening:
    tuner = call.args[0]
    before = recorder.aside("merges", _sample, tuner)
    note_the_state(recorder.runs, "merge", (yield))
    if before:
        recorder.aside("merges", _compare, recorder, tuner, before)


def _sample(tuner: torch.nn.Module) -> Unmerged:
    adapted = (layer for layer in tuner.modules() if layer._modules.get("lora_A"))
    layers = [layer for layer in adapted if isinstance(layer.get_base_layer(), torch.nn.Module)]
    plain = [layer for layer in layers if _only_adds(layer) and _is_readable(layer.get_base_layer())]
    if layers and not plain:
        raise CannotSee("only plain LoRA on whole float or bitsandbytes matrices is followed through a merge")
    return {layer: (_rows(layer), list(layer.merged_adapters)) for layer in spread_out(plain, LAYERS)}


def _only_adds(layer: torch.nn.Module) -> bool:
    """DoRA and its like also rescale the weight, and an adapter on a bare parameter leaves `weight` alone."""
    variants = getattr(layer, "lora_variant", None) or any(getattr(layer, "use_dora", {}).values())
    # Only peft's own `get_delta_weight` is called a second time.
    return not variants and not hasattr(layer, "parameter_name") and is_a_librarys(layer.get_delta_weight)


def _is_readable(base: torch.nn.Module) -> bool:
    weight = getattr(base, "weight", None)
    if weight is None or is_sharded(weight) or weight.is_meta:
        return False
    is_float = type(weight) is torch.nn.Parameter and weight.is_floating_point() and weight.element_size() > 1
    return is_float or type(weight).__name__ in _QUANTIZED


def _storage(layer: torch.nn.Module) -> str:
    weight = layer.get_base_layer().weight
    return _QUANTIZED.get(type(weight).__name__) or str(weight.dtype).removeprefix("torch.")


@torch.no_grad()
def _rows(layer: torch.nn.Module) -> torch.Tensor:
    base, storage = layer.get_base_layer(), _storage(layer)
    weight = base.weight.data
    if storage == "4-bit":
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight, base.weight.quant_state)
    elif storage == "8-bit":
        scales = base.state.SCB if base.weight.SCB is None else base.weight.SCB
        weight = weight[:ROWS].float() * scales[:ROWS, None].to(weight.device) / 127
    return weight[:ROWS].to("cpu", torch.float32, copy=True)


@torch.no_grad()
def _compare(recorder: Recorder, tuner: torch.nn.Module, before: Unmerged) -> None:
    wanted = along = missed = 0.0
    for layer, (rows, earlier) in before.items():
        if adapters := [name for name in layer.merged_adapters if name not in earlier]:
            change: Any = sum(layer.get_delta_weight(one)[:ROWS].to("cpu", torch.float32) for one in adapters)
            moved = _rows(layer) - rows
            wanted += float((change * change).sum())
            along += float((moved * change).sum())
            missed += float((moved - change).square().sum())
    is_merged = any(layer.merged_adapters != earlier for layer, (_, earlier) in before.items())
    if not is_merged or not math.isfinite(wanted):
        return
    merge = Merge(
        layers=len(before),
        storage=_storage(next(iter(before))),
        kept=round(along / wanted, 2) if wanted else 1.0,
        error=round(math.sqrt(missed / wanted), 2) if wanted else 0.0,
        is_zero=not wanted,
        unloaded_trained=tuner.model in adapted_bases,
    )
    recorder.runs.note_if_new(merge)
