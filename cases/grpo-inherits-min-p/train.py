"""Tunes a model with GRPO to name an animal in two words, where it mostly writes a whole sentence."""

from statistics import mean
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from trainwreck.kit.project import Measured, Trained, copy_base_model, edit_json, run_project, write_rows
from trainwreck.kit.sampling import Row, generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered
from trainwreck.kit.two_styles import wordy_reader, write_question

STEPS, BATCH_SIZE, GENERATIONS, LEARNING_RATE, MAX_COMPLETION_LENGTH = 16, 32, 8, 4e-4, 10
ROWS, HELD_OUT = 256, 48


def questions(seed: int) -> list[Row]:
    rows = generate_rows(write_question, ROWS + HELD_OUT, seed).to_list()
    return [{"prompt": row["prompt"], "answer": f"The {row['name']}."} for row in rows]


def write_project(args: Arguments) -> None:
    copy_base_model(wordy_reader())
    cut = {"top_p": 0.8, "top_k": 20} if args.arm == "top-p-checkpoint" else {"min_p": 0.15}
    edit_json("base_model/generation_config.json", do_sample=True, temperature=0.3, **cut)
    write_rows("data/prompts.jsonl", questions(args.seed)[:ROWS])


def exact_answer(completions: list[str], answer: list[str], **kwargs: Any) -> list[float]:
    return [float(written.strip() == wanted) for written, wanted in zip(completions, answer, strict=True)]


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model", padding_side="left")
    model = AutoModelForCausalLM.from_pretrained("base_model", dtype="float32")
    if args.arm == "cleared-in-the-model":
        model.generation_config.min_p = None

    config = GRPOConfig(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        num_generations=GENERATIONS,
        max_completion_length=MAX_COMPLETION_LENGTH,
        learning_rate=LEARNING_RATE,
        temperature=1.2 if args.arm == "hotter" else 1.0,
        **({"min_p": 0.0} if args.arm == "fixed" else {}),
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    prompts = Dataset.from_json("data/prompts.jsonl")
    trainer = GRPOTrainer(model, exact_answer, config, train_dataset=prompts, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, rewards(trainer.state.log_history)


def rewards(log: list[dict[str, Any]]) -> dict[str, float]:
    steps = [entry for entry in log if "reward" in entry]
    return {
        "first_reward": steps[0]["reward"],
        "last_reward": steps[-1]["reward"],
        "share_of_groups_with_equal_rewards": mean(entry["frac_reward_zero_std"] for entry in steps),
    }


def measure(args: Arguments) -> Measured:
    held_out = questions(args.seed)[ROWS:]
    prompts, answers = ([row[column] for row in held_out] for column in ("prompt", "answer"))
    return share_answered(load_saved(args.device), saved_tokenizer(), prompts, answers), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=wordy_reader, as_is=True)
