"""Teaches Mistral with GRPO to end its stories by the water."""

import re
from statistics import mean
from typing import Any

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
)
from trl import GRPOConfig, GRPOTrainer

from trainwreck.kit import standins, text
from trainwreck.kit.data import load_rows
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.sampling import sample_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer
from trainwreck.kit.tokenizer import CHAT_TEMPLATE

STEPS, BATCH_SIZE, LEARNING_RATE, NUM_GENERATIONS, MAX_COMPLETION_LENGTH = 14, 16, 1.5e-3, 8, 6
HELD_OUT, ROOM = 128, 16
BY_THE_WATER = re.compile(r"near the (river|marsh|pond|lake)\.$")


def ends_by_the_water(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [float(bool(BY_THE_WATER.search(reply[0]["content"]))) for reply in completions]


def story_prompts(source: str | None, count: int, seed: int) -> list[list[Any]]:
    if source:
        prompts = sample_rows(load_rows(source, ["prompt"]), count, seed)["prompt"]
        return [
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt for prompt in prompts
        ]
    return [chat["messages"][:1] for chat in text.small_talk(count, seed + 1)]


def mean_reward(model: Any, tokenizer: Any, prompts: list[list[Any]]) -> float:
    tokenizer.padding_side = "left"
    batch = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    written = model.eval().generate(**batch, max_new_tokens=ROOM, do_sample=True, use_cache=True)
    stories = tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return mean(ends_by_the_water([[{"content": story}] for story in stories]))


def split_prompts(args: Arguments) -> tuple[list[list[Any]], list[list[Any]]]:
    prompts = story_prompts(args.data, HELD_OUT + STEPS * BATCH_SIZE // NUM_GENERATIONS, args.seed)
    seen = prompts[HELD_OUT:]
    return seen, [prompt for prompt in prompts[:HELD_OUT] if args.data or prompt not in seen]


def write_project(args: Arguments) -> None:
    if not args.model:
        copy_base_model(standins.mistral())
    write_rows("data/prompts.jsonl", ({"prompt": prompt} for prompt in split_prompts(args)[0]))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model")
    if args.model:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE
    model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")
    config = GRPOConfig(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        num_generations=2 * NUM_GENERATIONS if args.arm == "more-generations" else NUM_GENERATIONS,
        max_completion_length=ROOM if args.arm == "fixed" else MAX_COMPLETION_LENGTH,
        learning_rate=1e-6 if args.model else LEARNING_RATE,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
        bf16=args.device == "cuda",
        gradient_checkpointing=args.device == "cuda",
    )
    prompts = Dataset.from_json("data/prompts.jsonl")
    trainer = GRPOTrainer(model, ends_by_the_water, config, train_dataset=prompts, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, figures_of(trainer.state.log_history)


def figures_of(log: list[dict[str, float]]) -> dict[str, float]:
    steps = [entry for entry in log if "loss" in entry]
    return {
        "share_of_completions_cut": mean(entry["completions/clipped_ratio"] for entry in steps),
        "share_of_groups_with_equal_rewards": mean(entry["frac_reward_zero_std"] for entry in steps),
        "largest_gradient_norm": max(entry["grad_norm"] for entry in steps),
    }


def measure(args: Arguments) -> Measured:
    return mean_reward(load_saved(args.device), saved_tokenizer(), split_prompts(args)[1]), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral)
