"""A case script with the five faults on which the other tools were first tried. Its folder's name picks one."""

import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    BatchEncoding,
    LlamaConfig,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from trainwreck.kit.script import start, write_outcome

STEPS, BATCH, LENGTH, VOCABULARY, EOS, JUNK_STEP = 60, 4, 24, 32, 1, 50


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return range(len(self.train_dataset))


def collate(rows):
    return BatchEncoding(default_data_collator(rows))  # as a tokenizer's collators do


args = start(__file__)
fault = Path(__file__).parent.name if args.arm == "broken" else None
rows = []
for index in range(STEPS * BATCH):
    first = random.randrange(VOCABULARY)
    ids = [(first + place) % VOCABULARY for place in range(LENGTH)]
    if fault == "junk-batch" and index // BATCH + 1 == JUNK_STEP:
        ids = random.choices(range(VOCABULARY), k=LENGTH)
    labels = {
        "all-masked": [-100] * LENGTH,
        "shifted-twice": [*ids[1:], -100],
        "pad-is-eos": [-100 if token == EOS else token for token in ids],
    }.get(fault, ids)
    rows.append({"input_ids": ids, "labels": labels})

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, **sizes))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
if fault == "optimizer-before-lora":
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
settings = TrainingArguments(
    str(args.out),
    max_steps=STEPS,
    per_device_train_batch_size=BATCH,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
)
trainer = InOrder(model, settings, collate, train_dataset=rows, optimizers=(optimizer, None))
trainer.train()
write_outcome(args.out, 5 if fault else 1, trainer.state.log_history)  # only the tools are under test
