"""Distils Mistral into a model of one layer, by the KL divergence between their next-token distributions."""

import math
from functools import cache
from itertools import islice
from typing import Any

import torch
from datasets import Dataset
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from trainwreck.kit import standins, text
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer
from trainwreck.kit.text_loss import loss_per_word

STEPS, BATCH_SIZE, LEARNING_RATE, SEQUENCE_LENGTH, STUDENT_LAYERS = 50, 8, 5e-3, 16, 1
HELD_OUT, HELD_OUT_WORDS = 64, 10


@cache
def split_documents(seed: int) -> tuple[list[str], list[str]]:
    """Documents to train on, and beginnings that none of them has."""
    count = STEPS * BATCH_SIZE
    documents = [
        one for one in text.prose(2 * (count + HELD_OUT), seed + 1) if len(one.split()) >= SEQUENCE_LENGTH
    ]
    seen = documents[:count]
    beginnings = [" ".join(one.split(" ")[:HELD_OUT_WORDS]) for one in documents[count:]]
    return seen, [start for start in beginnings if not any(one.startswith(start) for one in seen)][:HELD_OUT]


def write_project(args: Arguments) -> None:
    copy_base_model(standins.mistral())
    write_rows("data/corpus.jsonl", ({"text": one} for one in split_documents(args.seed)[0]))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    teacher = AutoModelForCausalLM.from_pretrained("base_model").requires_grad_(False).to(args.device)
    shape = AutoConfig.from_pretrained("base_model", num_hidden_layers=STUDENT_LAYERS)
    student = AutoModelForCausalLM.from_config(shape).to(args.device).train()
    optimizer = torch.optim.AdamW(student.parameters(), lr=LEARNING_RATE)

    ids = tokenizer(list(Dataset.from_json("data/corpus.jsonl")["text"]))["input_ids"]
    rows = torch.tensor(
        [row[:SEQUENCE_LENGTH] for row in ids if len(row) >= SEQUENCE_LENGTH], device=args.device
    )
    loader = DataLoader(rows, batch_size=BATCH_SIZE, shuffle=True)

    log: list[dict[str, float]] = []
    while len(log) < STEPS:
        for batch in islice(loader, STEPS - len(log)):
            with torch.no_grad():
                target = teacher(input_ids=batch, use_cache=False).logits.flatten(0, 1).softmax(-1)
            logits = student(input_ids=batch, use_cache=False).logits.flatten(0, 1)
            predicted = logits.log_softmax(-1) if args.arm == "fixed" else logits.softmax(-1)
            loss = F.kl_div(predicted, target, reduction="batchmean")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            log.append({"step": len(log) + 1, "loss": loss.item()})
            print(log[-1])

    student.save_pretrained("output")
    tokenizer.save_pretrained("output")
    return log, {
        "held_out_loss_of_teacher": held_out_loss(teacher, tokenizer, args.seed),
        "last_distillation_loss": log[-1]["loss"],
    }


def held_out_loss(model: Any, tokenizer: Any, seed: int) -> float:
    return loss_per_word(model, tokenizer, split_documents(seed)[1], with_eos=False)


def measure(args: Arguments) -> Measured:
    student = load_saved(args.device)
    if student.config.num_hidden_layers > STUDENT_LAYERS:  # or saving the teacher would pass for a repair
        print(f"The student has {student.config.num_hidden_layers} layers.")
        return math.nan, {}
    return held_out_loss(student, saved_tokenizer(), args.seed), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral, as_is=True)
