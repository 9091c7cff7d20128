"""A two-layer BERT with random weights, whose WordPiece vocabulary has the words of the fables."""

import re
import string
from collections.abc import Iterable

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

from trainwreck.kit.project import save_base_model

_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}


def save_untrained_bert(texts: Iterable[str]) -> None:
    """As the project's base model. Each word of `texts` is one token, and any other is spelled out."""
    tokenizer = _tokenizer(texts)
    config = BertConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=2,
        initializer_range=0.08,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    save_base_model(BertModel(config), tokenizer)


def _tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """Listed and not trained, since the WordPiece trainer gives other ids on each run."""
    letters = string.ascii_lowercase + string.digits
    words = sorted(set(re.findall("[a-z]+", " ".join(texts).lower())))
    pieces = [*_SPECIAL.values(), *string.punctuation, *letters, *(f"##{one}" for one in letters), *words]
    ids = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    tokenizer.decoder = decoders.WordPiece()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=512,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **_SPECIAL,
    )
