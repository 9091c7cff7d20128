"""A stand-in for a ModernBERT decoder. As in BERT and RoBERTa, its head has layers of its own."""

from pathlib import Path

from trainwreck.kit import wardens
from trainwreck.kit.cache import cached


def modernbert_decoder() -> Path:
    return cached(tiny_modernbert_decoder, *wardens.SOURCES)


def tiny_modernbert_decoder(folder: Path) -> None:
    settings = {"cls_token_id": 1, "sep_token_id": 2, "num_key_value_heads": 3, "initializer_range": 0.08}
    wardens.pretrain(folder, "modernbert-decoder", steps=200, **settings)
