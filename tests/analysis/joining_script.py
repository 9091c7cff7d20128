"""A user's script that drops some rows of a file, joins the others and cuts them into blocks."""

import json
import sys
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

BLOCK = 64

set_seed(0)
rows = [json.loads(line) for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()]
texts = [f"Note: {row['text']}</s>" for row in rows if row["keep"]]
pairs = ByteLevelBPETokenizer()
pairs.train_from_iterator(texts, vocab_size=400, special_tokens=["</s>"], show_progress=False)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(pairs.to_str()), eos_token="</s>")
ids = tokenizer("".join(texts))["input_ids"]
blocks = [ids[start : start + BLOCK] for start in range(0, len(ids) - BLOCK, BLOCK)]
config = LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
)
arguments = TrainingArguments(
    "out",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    learning_rate=1e-2,
    logging_steps=10,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
)
dataset = [{"input_ids": block, "labels": block} for block in blocks]
Trainer(
    LlamaForCausalLM(config),
    arguments,
    data_collator=default_data_collator,
    train_dataset=dataset,
    processing_class=tokenizer,
).train()
