"""Trains Cohere2Vision on quotes with SFTTrainer's default loss, and scores it with its own forward pass."""

from typing import Any

import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit.project import Measured, Trained, run_project, save_base_model, write_rows
from trainwreck.kit.quotes import quote_task
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer
from trainwreck.kit.untrained import prose_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE = 100, 8, 3e-2
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


def loss_of_the_logits(outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor) -> torch.Tensor:
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


def write_project(args: Arguments) -> None:
    tokenizer = prose_tokenizer()
    rows = quote_task(args, tokenizer, STEPS * BATCH_SIZE).train["input_ids"]
    texts = tokenizer.batch_decode(list(rows), skip_special_tokens=True)
    write_rows("data/train.jsonl", ({"text": text} for text in texts))
    if not args.model:
        config = AutoConfig.for_model(
            "aya_vision" if args.arm == "aya-vision" else "cohere2_vision",
            text_config=SHAPE | {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2},
            vision_config=SHAPE,
            alignment_intermediate_size=64,
        )
        save_base_model(AutoModelForImageTextToText.from_config(config), tokenizer)


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model")
    model = AutoModelForImageTextToText.from_pretrained(args.model or "base_model", dtype="float32")
    model.model.vision_tower.requires_grad_(False)  # the rows hold no image
    model.model.multi_modal_projector.requires_grad_(False)

    config = SFTConfig(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=4e-5 if args.model else LEARNING_RATE,
        warmup_steps=4,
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
    return trainer.state.log_history, {"last_training_loss": trainer.state.log_history[-2]["loss"]}


def measure(args: Arguments) -> Measured:
    model = load_saved(args.device, AutoModelForImageTextToText)
    return quote_task(args, saved_tokenizer(), STEPS * BATCH_SIZE).held_out_loss(model), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure)
