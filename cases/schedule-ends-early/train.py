"""Fine-tunes a small Llama in a plain loop, with a linear schedule, to say where a note about an animal should go."""

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    get_linear_schedule_with_warmup,
)

from trainwreck.kit import wardens
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered

EPOCHS, BATCH_SIZE, LEARNING_RATE = 2, 16, 3e-3
NUM_TRAINING_STEPS = 2  # left over from a trial run
ROWS = 320


def write_project(args: Arguments) -> None:
    copy_base_model(wardens.reader())
    write_rows("data/notes.jsonl", wardens.warden_rows(args, ROWS)[0])


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForCausalLM.from_pretrained("base_model").to(args.device).train()

    def encode(row: dict[str, str]) -> dict[str, list[int]]:
        prompt = tokenizer.encode(row["prompt"])
        answer = tokenizer.encode(row["completion"] + tokenizer.eos_token, add_special_tokens=False)
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    rows = [encode(row) for row in Dataset.from_json("data/notes.jsonl")]
    loader = DataLoader(
        rows, batch_size=BATCH_SIZE, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    scheduler = get_linear_schedule_with_warmup(
        optimizer,
        num_warmup_steps=0,
        num_training_steps=EPOCHS * len(loader) if args.arm == "fixed" else NUM_TRAINING_STEPS,
    )

    log: list[dict[str, float]] = []
    for _ in range(EPOCHS):
        for batch in loader:
            loss = model(**batch.to(args.device), use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            log.append(
                {"step": len(log) + 1, "loss": loss.item(), "learning_rate": scheduler.get_last_lr()[0]}
            )
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        print(log[-1])

    model.save_pretrained("output")
    tokenizer.save_pretrained("output")
    return log, {"steps_at_rate_zero": sum(entry["learning_rate"] == 0 for entry in log)}


def measure(args: Arguments) -> Measured:
    _, held_out = wardens.warden_rows(args, ROWS)
    prompts, answers = ([row[column] for row in held_out] for column in ("prompt", "completion"))
    return share_answered(load_saved(args.device), saved_tokenizer(), prompts, answers), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=wardens.reader, as_is=True)
