"""Fine-tunes a ModernBERT decoder with SFTTrainer's default loss, saves it, and lets it answer."""

from typing import Any

import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit import wardens
from trainwreck.kit.layered_head import modernbert_decoder
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered

STEPS, BATCH_SIZE, LEARNING_RATE = 40, 16, 3e-3


def loss_of_the_logits(outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor) -> torch.Tensor:
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


def write_project(args: Arguments) -> None:
    write_rows("data/train.jsonl", wardens.warden_rows(args, STEPS * BATCH_SIZE)[0])
    if not args.model:
        copy_base_model(wardens.reader() if args.arm == "llama" else modernbert_decoder())


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model")
    model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")

    config = SFTConfig(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=4e-5 if args.model else LEARNING_RATE,
        warmup_steps=3,
        **({"weight_decay": 0.1} if args.arm == "weight-decay" else {}),
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_json("data/train.jsonl"),
        processing_class=tokenizer,
        **({"compute_loss_func": loss_of_the_logits} if args.arm == "fixed" else {}),
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {
        "first_training_loss": trainer.state.log_history[0]["loss"],
        "last_training_loss": trainer.state.log_history[-2]["loss"],
    }


def measure(args: Arguments) -> Measured:
    _, held_out = wardens.warden_rows(args, STEPS * BATCH_SIZE)
    prompts, answers = ([row[column] for row in held_out] for column in ("prompt", "completion"))
    return share_answered(load_saved(args.device), saved_tokenizer(), prompts, answers), {}


if __name__ == "__main__":
    run_project(
        __file__, write_project, train, measure, prepare=lambda: (wardens.reader(), modernbert_decoder())
    )
