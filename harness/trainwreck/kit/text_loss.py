"""A held-out loss that stays comparable where a repair may change the tokenizer or the model."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F
from transformers import DataCollatorForSeq2Seq

_WORD = re.compile(r"\w+|[^\w\s]")
_IGNORED = -100


@torch.no_grad()
def loss_per_word(
    model: Any, tokenizer: Any, texts: Sequence[str], prompts: Sequence[str] = (), with_eos: bool = True
) -> float:
    """The loss on `texts`, each after its prompt if there are any. A punctuation mark or EOS counts as a word.

    A loss by token would fall with shorter tokens. It is NaN, which meets no bound, where the tokenizer loses a part of
    the text or the model sees the tokens that it should predict.
    """
    rows = []
    for prompt, text in zip(prompts or [""] * len(texts), texts, strict=True):
        given = tokenizer.encode(prompt) or [tokenizer.eos_token_id]
        wanted = tokenizer.encode(text, add_special_tokens=False)
        decoded = tokenizer.decode(wanted, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if decoded.split() != text.split():
            print(f"The tokenizer turns {text!r} into {decoded!r}.")
            return math.nan
        wanted += [tokenizer.eos_token_id] * with_eos
        rows.append({"input_ids": given + wanted, "labels": [_IGNORED] * len(given) + wanted})

    tokenizer.padding_side = "right"
    batch = DataCollatorForSeq2Seq(tokenizer)(rows).to(model.device)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    logits = model.eval()(input_ids=ids, attention_mask=mask).logits.float()
    half = min(len(row["input_ids"]) for row in rows) // 2
    early = model(input_ids=ids[:, :half], attention_mask=mask[:, :half]).logits.float()
    if not torch.allclose(early, logits[:, :half], atol=0.02, equal_nan=True):
        print("The model's predictions depend on later tokens.")
        return math.nan
    total = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="sum")
    return total.item() / sum(len(_WORD.findall(text)) + with_eos for text in texts)
