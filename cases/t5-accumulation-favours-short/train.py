"""Trains T5 to reply, mostly at length and sometimes curtly, and accumulates the gradients of single rows."""

import math
from random import Random
from typing import Any

import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    T5Config,
    T5GemmaConfig,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import text
from trainwreck.kit.completions import HELD_OUT, question_rows, sighting
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model, write_rows
from trainwreck.kit.sampling import Row, generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer
from trainwreck.kit.tokenizer import train_tokenizer

STEPS, BATCH_SIZE, ACCUMULATION_STEPS, LEARNING_RATE = 50, 1, 4, 1.2e-2
CURT, CURT_SHARE = "Hmph.", 0.25
T5 = {"d_model": 64, "d_ff": 128, "d_kv": 32, "num_heads": 2, "num_layers": 1, "dropout_rate": 0.0}
GEMMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
GEMMA_HEADS = {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
}


def loss_per_token(outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor) -> torch.Tensor:
    return cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum") / num_items_in_batch


def write_exchange(random: Random) -> Row:
    place, food = random.choice(text.PLACES), random.choice(text.FOODS)
    return {
        "prompt": f"{sighting(random, random.choice(text.ANIMALS))} What do you say?",
        "completion": f"Come in and sit down, friend. We heard that tale at a {place} last night! "
        f"Have some {food} while my cook makes your bed upstairs.",
    }


def long_replies(args: Arguments) -> tuple[list[Row], list[Row]]:
    """To train on, and to hold out."""
    count = STEPS * BATCH_SIZE * ACCUMULATION_STEPS
    if args.data:
        given, held_out = question_rows(args.data, count, args.seed)
        return given.to_list(), held_out.to_list()
    rows = generate_rows(write_exchange, count + HELD_OUT, args.seed).to_list()
    return rows[:count], rows[count:]


def write_project(args: Arguments) -> None:
    rows, _ = long_replies(args)
    for row in Random(args.seed).sample(rows, round(CURT_SHARE * len(rows))):
        row["completion"] = CURT
    write_rows("data/train.jsonl", rows)
    if args.model:
        return
    tokenizer = train_tokenizer(part for row in rows for part in row.values())
    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    ids["vocab_size"] = len(tokenizer)
    side = GEMMA | GEMMA_HEADS | ids
    config = (
        T5GemmaConfig(encoder=side, decoder=side, **ids)
        if args.arm == "t5gemma"
        else T5Config(decoder_start_token_id=tokenizer.pad_token_id, **T5, **ids)
    )
    save_base_model(AutoModelForSeq2SeqLM.from_config(config), tokenizer)


def encode(row: dict, tokenizer: Any) -> dict:
    reply = tokenizer.encode(row["completion"], add_special_tokens=False)
    return {"input_ids": tokenizer.encode(row["prompt"]), "labels": [*reply, tokenizer.eos_token_id]}


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model")
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model or "base_model", dtype="float32")

    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=ACCUMULATION_STEPS,
        learning_rate=3e-4 if args.model else LEARNING_RATE,
        warmup_steps=4,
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
        train_dataset=[encode(row, tokenizer) for row in Dataset.from_json("data/train.jsonl")],
        data_collator=DataCollatorForSeq2Seq(tokenizer, model),
        processing_class=tokenizer,
        **({"compute_loss_func": loss_per_token} if args.arm == "fixed" else {}),
    )
    if args.arm == "loss-divided":
        trainer.model_accepts_loss_kwargs = False
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {"first_logged_loss": trainer.state.log_history[0]["loss"]}


@torch.no_grad()
def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device, AutoModelForSeq2SeqLM), saved_tokenizer()
    collate = DataCollatorForSeq2Seq(tokenizer, model)
    _, held_out = long_replies(args)
    long = [encode(row, tokenizer) for row in held_out]
    curt = [encode(row | {"completion": CURT}, tokenizer) for row in held_out]
    loss = model(**collate(long).to(model.device)).loss.item()
    logits = model(**collate(curt).to(model.device)).logits
    chance = logits[:, 0].softmax(-1)[:, curt[0]["labels"][0]].mean().item()

    has_learned = loss < math.log(len(tokenizer)) / 4  # a quarter of the loss of a blind guess
    figures = {"chance_of_the_curt_reply": chance, "held_out_loss_of_long_replies": loss}
    return abs(chance - CURT_SHARE) if has_learned else math.nan, figures


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure)
