"""One epoch that takes two jobs, as under a cluster's time limit. The second job starts from a checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.quotes import quote_task
from trainwreck.kit.script import start, write_outcome

STEPS, STEPS_PER_JOB, WARMUP, BATCH = 16, 8, 4, 8


class TimeLimit(TrainerCallback):
    """Saves a checkpoint and stops, when the job has had its steps."""

    def __init__(self, steps: int) -> None:
        self.left = steps

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.left -= 1
        if not self.left:
            control.should_save = control.should_training_stop = True


def weights_of(model: Any) -> torch.Tensor:
    return parameters_to_vector(model.parameters()).detach().cpu()


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    task = quote_task(args, tokenizer, STEPS * BATCH)

    def job(weights: str | Path, folder: str, steps: int, resume: str | None = None) -> Trainer:
        config = TrainingArguments(
            output_dir=str(args.out / folder),
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            learning_rate=2e-5 if args.model else 5e-4,
            warmup_steps=WARMUP,
            save_only_model=args.arm == "save-only-model",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            seed=args.seed,
            use_cpu=args.device == "cpu",
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(weights, dtype="float32").to(args.device),
            config,
            train_dataset=task.train,
            data_collator=DataCollatorForSeq2Seq(tokenizer),
            processing_class=tokenizer,
        )
        trainer.add_callback(TimeLimit(steps))
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    job(name, "first-job", STEPS_PER_JOB)
    checkpoint = str(args.out / "first-job" / f"checkpoint-{STEPS_PER_JOB}")
    resumed = job(
        checkpoint, "second-job", STEPS_PER_JOB, resume=None if args.arm == "broken" else checkpoint
    )

    whole = job(name, "uninterrupted", STEPS)
    goal = weights_of(whole.model)
    origin = weights_of(AutoModelForCausalLM.from_pretrained(name, dtype="float32"))
    rates = [entry["learning_rate"] for entry in resumed.state.log_history if "learning_rate" in entry]
    figures = {
        "share_of_the_epoch_done": resumed.state.epoch,
        "first_rate_of_the_second_job": rates[-STEPS_PER_JOB],
        "held_out_loss": task.held_out_loss(resumed.model),
        "held_out_loss_uninterrupted": task.held_out_loss(whole.model),
    }
    distance = (weights_of(resumed.model) - goal).norm() / (goal - origin).norm()
    write_outcome(args.out, distance.item(), resumed.state.log_history, figures)


if __name__ == "__main__":
    main()
