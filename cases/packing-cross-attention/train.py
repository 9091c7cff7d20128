"""Fine-tunes with SFTTrainer on packed rows that tell birds from beasts."""

from random import Random
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit import standins, text
from trainwreck.kit.completions import HELD_OUT, answer_loss, question_rows
from trainwreck.kit.script import start, write_outcome

ROWS, STEPS, BATCH, LENGTH = 240, 32, 4, 72
BIRDS = ("heron", "owl", "crow", "swan")


def sorting_rows(count: int, random: Random) -> Dataset:
    beasts = [animal for animal in text.ANIMALS if animal not in BIRDS]

    def write(is_bird: bool) -> dict[str, str]:
        animal = random.choice(BIRDS if is_bird else beasts)
        prompt = f"The {random.choice(text.COLOURS)} {animal} lives by the"
        return {"prompt": prompt, "completion": " tower" if is_bird else " cave"}

    return Dataset.from_list([write(random.random() < 0.5) for _ in range(count)])


def kept_apart(batch: dict[str, Any], eos: int) -> dict[str, Any]:
    """The same blocks, with no attention mask and with positions that start again after each EOS."""
    ids = batch["input_ids"]
    places = torch.arange(ids.shape[1]).expand_as(ids)
    starts = torch.where(ids.roll(1, dims=1) == eos, places, 0).cummax(dim=1).values
    return {"input_ids": ids, "labels": batch["labels"], "position_ids": places - starts}


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    if args.data:
        rows, held_out = question_rows(args.data, ROWS, args.seed)
    else:
        random = Random(args.seed)
        rows, held_out = sorting_rows(ROWS, random), sorting_rows(HELD_OUT, random)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    config = SFTConfig(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=4e-5 if args.model else 2e-3,
        warmup_steps=4,
        packing=True,
        packing_strategy="bfd" if args.arm == "fixed" else "wrapped",
        max_length=2048 if args.model else LENGTH,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
        bf16=False,
        activation_checkpointing=False,
    )
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    if args.arm == "kept-apart":
        collate = trainer.data_collator
        trainer.data_collator = lambda blocks: kept_apart(collate(blocks), tokenizer.eos_token_id)
    trainer.train()

    log = trainer.state.log_history
    figures = {"last_logged_loss": [entry["loss"] for entry in log if "loss" in entry][-1]}
    write_outcome(args.out, answer_loss(model, tokenizer, held_out), log, figures)


if __name__ == "__main__":
    main()
