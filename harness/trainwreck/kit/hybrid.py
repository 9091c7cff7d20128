"""A stand-in for a hybrid model: an LFM2 that has had the lessons of `wardens.reader`."""

from pathlib import Path

from trainwreck.kit import wardens
from trainwreck.kit.cache import cached


def lfm2() -> Path:
    return cached(tiny_lfm2, *wardens.SOURCES)


def tiny_lfm2(folder: Path) -> None:
    layers = ["conv", "full_attention", "conv"]
    shape = {"num_hidden_layers": len(layers), "intermediate_size": 128, "block_auto_adjust_ff_dim": False}
    wardens.pretrain(folder, "lfm2", steps=200, layer_types=layers, **shape)
