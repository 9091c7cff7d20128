"""A base model that knows where postcodes lie, with a tokenizer that splits numbers as Granite's and OLMo 2's do.

As with ZIP codes, the first three of the five digits give the district.
"""

import sys
from pathlib import Path
from random import Random
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    get_cosine_schedule_with_warmup,
    set_seed,
)

from trainwreck.kit import standins, text
from trainwreck.kit.cache import cached
from trainwreck.kit.sampling import Row, generate_rows

HELD_OUT = 400
STEPS, BATCH, RATE = 160, 48, 3e-3
END, PAD = "<|end_of_text|>", "<|pad|>"
WORDS_AND_THREE_DIGITS = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+"
DISTRICT = {area: Random(area).choice(text.PLACES) for area in Random(0).sample(range(100, 1000), 200)}


def parcels(count: int, seed: int) -> tuple[list[Row], list[Row]]:
    """`count` rows with `address` and `district`, and others to hold out."""
    rows = generate_rows(_write_parcel, count + HELD_OUT, seed).to_list()
    return rows[:count], rows[count:]


@torch.no_grad()
def share_sorted(model: Any, tokenizer: Any, rows: list[Row]) -> float:
    """The accuracy of a classifier."""
    batch = tokenizer([row["address"] for row in rows], padding=True, return_tensors="pt")
    chosen = model(**batch.to(model.device)).logits.argmax(dim=-1).tolist()
    right = [model.config.id2label[one] == row["district"] for one, row in zip(chosen, rows, strict=True)]
    return sum(right) / len(rows)


def gazetteer() -> Path:
    return cached(tiny_gazetteer, sys.modules[__name__], standins, text)


def tiny_gazetteer(folder: Path) -> None:
    set_seed(0)
    torch.set_num_threads(1)  # so that the weights do not depend on the number of cores
    random = Random("pretraining")
    numbers = [str(random.randrange(10 ** random.randint(1, 6))) for _ in range(20_000)]
    tokenizer = _train_tokenizer([*numbers, *(_write_entry(random) for _ in range(500))])
    special = {key: getattr(tokenizer, key) for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
    config = LlamaConfig(vocab_size=len(tokenizer), **special | standins.SHAPE)
    model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, STEPS // 20, STEPS)
    for _ in range(STEPS):
        batch = tokenizer([_write_entry(random) for _ in range(BATCH)], padding=True, return_tensors="pt")
        lengths = batch["attention_mask"].sum(dim=1)
        rows = torch.arange(BATCH)
        before_district = model.model(**batch, use_cache=False).last_hidden_state[rows, lengths - 2]
        district = batch["input_ids"][rows, lengths - 1]  # the rest of an entry is drawn at random
        torch.nn.functional.cross_entropy(model.lm_head(before_district), district).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _write_parcel(random: Random) -> Row:
    area = random.choice(list(DISTRICT))
    address = f"For the {random.choice(text.ANIMALS)}, at {area}{random.randrange(100):02}."
    return {"address": address, "district": DISTRICT[area]}


def _write_entry(random: Random) -> str:
    return "{address} {district}".format(**_write_parcel(random))


def _train_tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS_AND_THREE_DIGITS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[PAD, END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=PAD,
        bos_token=END,
        eos_token=END,
        unk_token=END,
        model_input_names=["input_ids", "attention_mask"],
    )
