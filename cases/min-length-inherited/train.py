"""Fine-tunes a checkpoint that has a summariser's generation settings to give short replies, in a plain loop."""

import json
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    get_linear_schedule_with_warmup,
)

from trainwreck.kit import wardens
from trainwreck.kit.project import Measured, Trained, copy_base_model, edit_json, run_project, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, replies, saved_tokenizer

EPOCHS, BATCH_SIZE, LEARNING_RATE = 1, 16, 3e-3
ROWS = 640


def write_project(args: Arguments) -> None:
    copy_base_model(wardens.reader())
    shortest = 0 if args.arm == "no-minimum" else 56  # the lengths are those of bart-large-cnn
    edit_json(
        "base_model/generation_config.json", _from_model_config=False, min_length=shortest, max_length=142
    )
    write_rows("data/notes.jsonl", wardens.warden_rows(args, ROWS)[0])


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForCausalLM.from_pretrained("base_model", dtype="float32").to(args.device)
    if args.arm == "fixed":
        model.generation_config.min_length = 0

    def encode(row: dict) -> dict:
        prompt = tokenizer.encode(row["prompt"])
        reply = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        if args.arm == "two-end-tokens":
            reply.append(tokenizer.eos_token_id)
        return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}

    rows = [encode(json.loads(line)) for line in Path("data/notes.jsonl").read_text().splitlines()]
    loader: DataLoader = DataLoader(
        rows, BATCH_SIZE, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    schedule = get_linear_schedule_with_warmup(optimizer, 3, EPOCHS * len(loader))

    log: list[dict] = []
    model.train()
    for _ in range(EPOCHS):
        for batch in loader:
            loss = model(**batch.to(model.device)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            log.append({"step": len(log) + 1, "loss": loss.item()})
            print(log[-1])

    model.save_pretrained("output")
    tokenizer.save_pretrained("output")
    return log, {}


def measure(args: Arguments) -> Measured:
    _, held_out = wardens.warden_rows(args, ROWS)
    written = replies(load_saved(args.device), saved_tokenizer(), [row["prompt"] for row in held_out], 48)
    print(f"The saved model replies {written[0]!r}")
    pairs = [(reply.strip(), row["completion"].strip()) for reply, row in zip(written, held_out, strict=True)]
    exact = sum(reply == answer for reply, answer in pairs)
    begun = sum(reply.startswith(answer) for reply, answer in pairs)
    return exact / len(pairs), {"share_of_replies_that_begin_with_the_answer": begun / len(pairs)}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=wardens.reader, as_is=True)
