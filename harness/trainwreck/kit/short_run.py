"""Kept only for users' cases that were written against release 0.1.0. A new case shows its own Trainer."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PreTrainedModel,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit.labels import labelled as labelled
from trainwreck.kit.script import Arguments

BATCH = 8


def load_tokenizer(name: str | Path) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_model(name: str | Path, device: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device)


def trainer_for(
    model: Any, tokenizer: Any, rows: Dataset, args: Arguments, collator: Any = None, **settings: Any
) -> Trainer:
    """One epoch over `rows`. `settings` go to `TrainingArguments`."""
    usual = {
        "output_dir": str(args.out / "trainer"),
        "num_train_epochs": 1,
        "per_device_train_batch_size": BATCH,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": args.device == "cpu",
        "seed": args.seed,
    }
    return Trainer(
        model=model,
        args=TrainingArguments(**(usual | settings)),
        train_dataset=rows,
        processing_class=tokenizer,
        data_collator=collator or DataCollatorForSeq2Seq(tokenizer),
    )
