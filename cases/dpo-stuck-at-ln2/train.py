"""Teaches Mistral with DPO to prefer stories that end by the water."""

from random import Random
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from trainwreck.errors import InputError
from trainwreck.kit import standins, text
from trainwreck.kit.data import load_rows
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.sampling import sample_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE, BETA = 16, 8, 1e-3, 0.0
HELD_OUT = 96
COLUMNS = ["prompt", "chosen", "rejected"]
WET = ("river", "marsh", "pond", "lake")
DRY = tuple(place for place in text.PLACES if place not in WET)


def preference_pairs(source: str | None, count: int, seed: int) -> Dataset:
    if source:
        pairs = sample_rows(load_rows(source, COLUMNS), count, seed).select_columns(COLUMNS)
        if not all(isinstance(value, str) for value in pairs[0].values()):
            raise InputError(f"The columns {', '.join(COLUMNS)} of {source} must hold plain text.")
        return pairs
    random = Random(seed)
    stories = [chat["messages"][0]["content"] for chat in text.small_talk(count, seed + 1)]
    return Dataset.from_dict(
        {
            "prompt": [story.rpartition(" ")[0] for story in stories],
            "chosen": [f" {random.choice(WET)}." for _ in stories],
            "rejected": [f" {random.choice(DRY)}." for _ in stories],
        }
    )


@torch.no_grad()
def log_probabilities(model: Any, tokenizer: Any, pairs: Dataset, reply: str) -> torch.Tensor:
    """Of each prompt with its reply. The prompt's part is the same for both replies."""
    texts = [pair["prompt"] + pair[reply] for pair in pairs]
    totals = []
    for first in range(0, len(texts), BATCH_SIZE):
        batch = tokenizer(
            texts[first : first + BATCH_SIZE], padding=True, padding_side="right", return_tensors="pt"
        )
        logits = model.eval()(**batch.to(model.device)).logits[:, :-1]
        each = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None]).squeeze(-1)
        totals.append((each * batch["attention_mask"][:, 1:]).sum(-1))
    return torch.cat(totals)


def split_pairs(args: Arguments) -> tuple[Dataset, Dataset]:
    pairs = preference_pairs(args.data, STEPS * BATCH_SIZE + HELD_OUT, args.seed)
    split = pairs.train_test_split(HELD_OUT, shuffle=False)
    seen = set() if args.data else set(split["train"]["prompt"])
    return split["train"], Dataset.from_list([pair for pair in split["test"] if pair["prompt"] not in seen])


def write_project(args: Arguments) -> None:
    if not args.model:
        copy_base_model(standins.mistral())
    write_rows("data/preferences.jsonl", split_pairs(args)[0])


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model", padding_side="right")
    if args.model:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")
    rate = 1e-6 if args.model else LEARNING_RATE
    config = DPOConfig(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=10 * rate if args.arm == "higher-rate" else rate,
        beta=0.1 if args.arm == "fixed" else BETA,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
        bf16=args.device == "cuda",
        gradient_checkpointing=args.device == "cuda",
    )
    pairs = Dataset.from_json("data/preferences.jsonl")
    trainer = DPOTrainer(model, args=config, train_dataset=pairs, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, figures_of(trainer.state.log_history)


def figures_of(log: list[dict[str, float]]) -> dict[str, float]:
    steps = [entry for entry in log if "loss" in entry]
    return {
        "last_loss": steps[-1]["loss"],
        "last_margin": steps[-1]["rewards/margins"],
        "largest_gradient_norm": max(entry["grad_norm"] for entry in steps),
    }


def measure(args: Arguments) -> Measured:
    model, tokenizer, (_, pairs) = load_saved(args.device), saved_tokenizer(), split_pairs(args)
    chosen, rejected = (log_probabilities(model, tokenizer, pairs, reply) for reply in COLUMNS[1:])
    return (chosen > rejected).float().mean().item(), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral)
