"""A chat model that answers a note with a tool call, and requests for a tool that it has not learnt."""

import json
import sys
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    LlamaConfig,
    get_cosine_schedule_with_warmup,
    set_seed,
)

from trainwreck.kit import completions, standins, text
from trainwreck.kit import tokenizer as tokenizers
from trainwreck.kit.cache import cached
from trainwreck.kit.sampling import Row

STEPS, BATCH, RATE = 190, 12, 3e-3
TAGS = ["<tool_call>", "</tool_call>"]
# It writes a call as Qwen2.5's template does.
TEMPLATE = """\
{{- bos_token }}
{%- for message in messages %}
    {{- '<|' + message.role + '|>\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}
        {{- '}</tool_call>' }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' else '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|assistant|>\\n' }}
{%- endif %}
"""


def write_request(random: Random) -> Row:
    animal = random.choice(text.ANIMALS)
    return {
        "note": f"{completions.sighting(random, animal)} Who is told?",
        "place": text.HOME[animal],
    }


def exchange(note: str, tool: str, arguments: dict[str, str] | str) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": tool, "arguments": arguments}}
    return {
        "prompt": [{"role": "user", "content": note}],
        "completion": [{"role": "assistant", "content": "", "tool_calls": [call]}],
    }


def caller() -> Path:
    return cached(tiny_caller, sys.modules[__name__], completions, standins, text, tokenizers)


def tiny_caller(folder: Path) -> None:
    set_seed(0)
    torch.set_num_threads(1)  # so that the weights do not depend on the number of cores
    # A real vocabulary has tokens for JSON, plain and escaped.
    calls = [
        json.dumps({"name": "notify", "arguments": arguments})
        for place in text.PLACES
        for arguments in ({"place": place}, json.dumps({"place": place}))
    ]
    tokenizer = tokenizers.train_tokenizer(
        [*text.prose(300, seed=0), *calls, "<|user|>\n<|assistant|>\nvisit"]
    )
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = TEMPLATE
    special = {key: getattr(tokenizer, key) for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
    model = AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=len(tokenizer), **special | standins.SHAPE)
    )
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, STEPS // 20, STEPS)
    collate, random = DataCollatorForSeq2Seq(tokenizer), Random(0)
    for _ in range(STEPS):
        model(**collate([_lesson(random, tokenizer) for _ in range(BATCH)]), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _lesson(random: Random, tokenizer: Any) -> dict[str, list[int]]:
    animal = random.choice(text.ANIMALS)
    row = exchange(
        f"{completions.sighting(random, animal)} Where is it?", "visit", {"place": text.HOME[animal]}
    )
    asked = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False))
    ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"], return_dict=False)
    return {"input_ids": ids, "labels": [completions.IGNORED] * asked + ids[asked:]}
