"""The training loop of the base models that are taught a little more than `wardens.pretrain` teaches."""

from collections.abc import Callable, Mapping
from random import Random
from typing import Any

import torch
from transformers import DataCollatorForSeq2Seq, get_cosine_schedule_with_warmup, set_seed

from trainwreck.kit.completions import encode
from trainwreck.kit.sampling import Row

BATCH = 16
Batches = Callable[[Random], Mapping[str, torch.Tensor]]


def begin() -> None:
    """Makes the weights the same on every build, whatever the number of cores."""
    set_seed(0)
    torch.set_num_threads(1)


def batches_of(write_row: Callable[[Random], Row], tokenizer: Any) -> Batches:
    collate = DataCollatorForSeq2Seq(tokenizer)
    return lambda random: collate([encode(write_row(random), tokenizer) for _ in range(BATCH)])


def teach(model: Any, next_batch: Batches, steps: int, rate: float) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, betas=(0.9, 0.95), fused=True)
    schedule, random = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps), Random(0)
    for _ in range(steps):
        model(**next_batch(random), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
