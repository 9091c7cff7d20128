"""Merges an adapter into a mixture of experts, and then teaches it shorter answers on a few rows."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit import expert_adapter, text, winter
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.sampling import generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered

STEPS, BATCH_SIZE, LEARNING_RATE = 24, 8, 1.5e-4
ROWS, HELD_OUT = 240, 96
IN_THE_ROWS = text.ANIMALS[::2]


def notes(animals: tuple[str, ...], count: int, seed: int) -> Dataset:
    return generate_rows(partial(winter.write_note, animals=animals), count, seed)


def write_project(args: Arguments) -> None:
    copy_base_model(expert_adapter.lfm2_moe())
    expert_adapter.write_adapter(Path("winter_adapter"), per_expert=args.arm != "stacked-adapter")
    write_rows("data/train.jsonl", notes(IN_THE_ROWS, ROWS, args.seed))


@torch.no_grad()
def merge_experts(model: Any, folder: str) -> None:
    config, weights = PeftConfig.from_pretrained(folder), load_file(f"{folder}/adapter_model.safetensors")
    for name, lora_a in weights.items():
        if found := re.fullmatch(r"base_model\.model\.(.*\.experts)\.(\d+)\.(w\d)\.lora_A\.weight", name):
            experts, number = model.get_submodule(found[1]), int(found[2])
            gate, up = experts.gate_up_proj[number].chunk(2)
            weight = {"w1": gate, "w3": up, "w2": experts.down_proj[number]}[found[3]]
            weight += config.lora_alpha / config.r * weights[name.replace("lora_A", "lora_B")] @ lora_a


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForCausalLM.from_pretrained("base_model", dtype="float32")
    model = PeftModel.from_pretrained(model, "winter_adapter").merge_and_unload()
    if args.arm == "fixed":
        merge_experts(model, "winter_adapter")
    model.requires_grad_(True)

    config = SFTConfig(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=10 * LEARNING_RATE if args.arm == "higher-rate" else LEARNING_RATE,
        warmup_steps=2,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    rows = Dataset.from_json("data/train.jsonl")
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {"last_training_loss": trainer.state.log_history[-2]["loss"]}


def measure(args: Arguments) -> Measured:
    others = tuple(animal for animal in text.ANIMALS if animal not in IN_THE_ROWS)
    model, tokenizer = load_saved(args.device), saved_tokenizer()

    def share_right(rows: dict[str, list[str]]) -> float:
        return share_answered(model, tokenizer, rows["prompt"], rows["completion"])

    of_the_rows = share_right(notes(IN_THE_ROWS, ROWS + HELD_OUT // 2, args.seed)[ROWS:])
    outcome = share_right(notes(others, HELD_OUT, args.seed)[:])
    return outcome, {"share_right_for_the_animals_in_the_rows": of_the_rows}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=expert_adapter.winter_adapter, as_is=True)
