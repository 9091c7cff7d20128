"""Kept only for users' cases that were written against release 0.1.0. A new case shows its own settings."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from trainwreck.kit import standins
from trainwreck.kit.script import Arguments

REAL_MODEL_RATE_FACTOR = 0.02  # a stand-in takes a far higher rate than a real model does


def load_causal(args: Arguments) -> tuple[Any, Any]:
    """The tokenizer and the fp32 model that `--model` names, or else the Mistral stand-in."""
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer, AutoModelForCausalLM.from_pretrained(name, dtype="float32")


def settings(args: Arguments, steps: int, batch: int, rate: float) -> dict[str, Any]:
    """For TrainingArguments or SFTConfig: fp32, a log entry at every step, and nothing saved or reported."""
    return {
        "output_dir": str(args.out / "trainer"),
        "max_steps": steps,
        "per_device_train_batch_size": batch,
        "learning_rate": rate * REAL_MODEL_RATE_FACTOR if args.model else rate,
        "warmup_steps": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "seed": args.seed,
        "use_cpu": args.device == "cpu",
        "bf16": False,
        "activation_checkpointing": False,
    }
