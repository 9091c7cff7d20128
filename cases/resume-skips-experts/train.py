"""Teaches a mixture of experts to answer questions. The first job meets its limit, and a second one resumes."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from trainwreck.kit.completions import question_rows
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered
from trainwreck.kit.untrained import untrained_or

STEPS, BATCH_SIZE, LEARNING_RATE, FIRST_JOB_SHARE = 50, 16, 4e-3, 0.9
ROWS = 480
EXPERTS = {"num_local_experts": 4, "intermediate_size": 128}


class JobLimit(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == round(FIRST_JOB_SHARE * state.max_steps):
            control.should_save = control.should_training_stop = True


def write_project(args: Arguments) -> None:
    Path("data").mkdir()
    question_rows(args.data, ROWS, args.seed)[0].to_parquet("data/train.parquet")
    if not args.model:
        model_type, shape = ("mistral", {}) if args.arm == "dense-model" else ("mixtral", EXPERTS)
        save_base_model(*untrained_or(None, model_type, initializer_range=0.05, **shape))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def encode(row: dict) -> dict:
        prompt = tokenizer.encode(row["prompt"])
        answer = tokenizer.encode(row["completion"] + tokenizer.eos_token, add_special_tokens=False)
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    dataset = [encode(row) for row in Dataset.from_parquet("data/train.parquet")]

    def run_job(checkpoint: str | None = None) -> Trainer:
        if args.arm == "fixed":
            model = AutoModelForCausalLM.from_pretrained(
                checkpoint or (args.model or "base_model"), dtype="float32"
            )
        else:
            model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")
        config = TrainingArguments(
            output_dir="output",
            max_steps=STEPS,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=1e-4 if args.model else LEARNING_RATE,
            warmup_steps=4,
            **({"restore_callback_states_from_checkpoint": True} if args.arm == "callback-states" else {}),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            seed=args.seed,
            use_cpu=args.device == "cpu",
        )
        trainer = Trainer(
            model,
            config,
            DataCollatorForSeq2Seq(tokenizer),
            dataset,
            processing_class=tokenizer,
            callbacks=[JobLimit()],
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer

    step = run_job().state.global_step
    trainer = run_job(f"output/checkpoint-{step}")
    trainer.save_model()
    return trainer.state.log_history, around_the_stop(trainer.state.log_history, step)


def around_the_stop(log: list[dict[str, Any]], stop: int) -> dict[str, float]:
    losses = {entry["step"]: entry["loss"] for entry in log if "loss" in entry}
    return {
        "loss_before_the_stop": losses[stop],
        "loss_after_the_resume": losses[stop + 1],
        "fault_step": stop + 1,
    }


def measure(args: Arguments) -> Measured:
    _, held_out = question_rows(args.data, ROWS, args.seed)
    prompts, answers = list(held_out["prompt"]), list(held_out["completion"])
    return share_answered(load_saved(args.device), saved_tokenizer(), prompts, answers), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure)
