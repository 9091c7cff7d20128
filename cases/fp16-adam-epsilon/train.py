"""Fine-tunes Mistral in a plain loop, with its weights in float16 to save memory."""

import math
from itertools import islice

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from trainwreck.kit import standins
from trainwreck.kit.completions import question_rows
from trainwreck.kit.precision import widen_cpu_products
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer
from trainwreck.kit.text_loss import loss_per_word

STEPS, BATCH_SIZE, LEARNING_RATE = 12, 8, 1e-3


def write_project(args: Arguments) -> None:
    if not args.model:
        copy_base_model(standins.mistral())
    rows, _ = question_rows(args.data, STEPS * BATCH_SIZE, args.seed)
    write_rows("data/train.jsonl", rows)


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model", padding_side="right")
    if args.model:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(
        args.model or "base_model", dtype=torch.float32 if args.arm == "fixed" else torch.float16
    )
    model.to(args.device).train()

    def encode(row: dict[str, str]) -> dict[str, list[int]]:
        prompt = tokenizer.encode(row["prompt"])
        answer = tokenizer.encode(row["completion"] + tokenizer.eos_token, add_special_tokens=False)
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    rows = [encode(row) for row in Dataset.from_json("data/train.jsonl")]
    loader = DataLoader(
        rows, batch_size=BATCH_SIZE, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer)
    )
    rate = 2e-5 if args.model else LEARNING_RATE
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate / 100 if args.arm == "lower-rate" else rate)

    log: list[dict[str, float]] = []
    while len(log) < STEPS:
        for batch in islice(loader, STEPS - len(log)):
            loss = model(**batch.to(args.device), use_cache=False).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            log.append({"step": len(log) + 1, "loss": loss.item(), "grad_norm": norm.item()})
            print(log[-1])

    model.save_pretrained("output")
    tokenizer.save_pretrained("output")
    return log, {
        "first_loss": log[0]["loss"],
        "first_gradient_norm": log[0]["grad_norm"],
        "share_of_weights_not_finite": share_not_finite(model),
    }


def share_not_finite(model: torch.nn.Module) -> float:
    spoiled = sum(int((~weight.isfinite()).sum()) for weight in model.parameters())
    return spoiled / sum(weight.numel() for weight in model.parameters())


def measure(args: Arguments) -> Measured:
    _, held_out = question_rows(args.data, STEPS * BATCH_SIZE, args.seed)
    answers, prompts = list(held_out["completion"]), list(held_out["prompt"])
    loss = loss_per_word(load_saved(args.device), saved_tokenizer(), answers, prompts)
    return math.exp(-loss) if math.isfinite(loss) else 0.0, {}


if __name__ == "__main__":
    widen_cpu_products()
    run_project(__file__, write_project, train, measure, prepare=standins.mistral)
