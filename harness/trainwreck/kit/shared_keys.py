"""Stand-ins for Gemma 4. In one, the last two of three layers read the keys and values of the first."""

from pathlib import Path

from trainwreck.kit import wardens
from trainwreck.kit.cache import cached


def gemma4(shares_keys: bool) -> Path:
    return cached(tiny_gemma4 if shares_keys else tiny_gemma4_own_keys, *wardens.SOURCES)


def tiny_gemma4(folder: Path, shared: int = 2) -> None:
    layers = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": shared}
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "global_head_dim": 32}
    settings = {"hidden_size_per_layer_input": 0, "initializer_range": 0.08}
    wardens.pretrain(folder, "gemma4_text", steps=200, **layers, **sizes, **settings)


def tiny_gemma4_own_keys(folder: Path) -> None:
    tiny_gemma4(folder, shared=0)
