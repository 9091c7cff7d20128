"""Tunes a language model into a classifier with LoRA, saves the adapter, and scores the reloaded one."""

from random import Random
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins, text
from trainwreck.kit.data import load_rows
from trainwreck.kit.sampling import sample_rows
from trainwreck.kit.script import Arguments, start, write_outcome

STEPS, BATCH, HELD_OUT = 24, 16, 96


def sightings(count: int, seed: int) -> Dataset:
    """Sentences, each labelled with the animal that it names."""
    random = Random(seed)
    rows = []
    for _ in range(count):
        animal = random.choice(text.ANIMALS)
        things, deed, colour = (random.choice(words) for words in (text.THINGS, text.DEEDS, text.COLOURS))
        rows.append({"text": f"The {things} were {deed} by the {colour} {animal}", "label": animal})
    return Dataset.from_list(rows)


def load_classifier(args: Arguments, labels: int, tokenizer: Any) -> Any:
    """The checkpoint has no classification head, so each call draws a new one."""
    model = AutoModelForSequenceClassification.from_pretrained(
        args.model or standins.mistral(),
        num_labels=labels,
        pad_token_id=tokenizer.pad_token_id,
        dtype="float32",
    )
    return model.to(args.device)


@torch.no_grad()
def accuracy(model: Any, rows: Dataset, collator: Any) -> float:
    batch = collator(rows.to_list()).to(model.device)
    return (model.eval()(**batch).logits.argmax(-1) == batch["labels"]).float().mean().item()


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    count = STEPS * BATCH + HELD_OUT
    if args.data:
        rows = sample_rows(load_rows(args.data, ["text", "label"]), count, args.seed)
    else:
        rows = sightings(count, args.seed)
    classes = sorted(set(rows["label"]))
    tokenizer = AutoTokenizer.from_pretrained(args.model or standins.mistral())
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer(list(rows["text"]), truncation=True, max_length=256)
    rows = Dataset.from_dict({**encoded, "labels": [classes.index(label) for label in rows["label"]]})
    split = rows.train_test_split(HELD_OUT, shuffle=False)
    collator = DataCollatorWithPadding(tokenizer)

    adapter = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        task_type="SEQ_CLS" if args.arm == "fixed" else None,
    )
    trained = get_peft_model(load_classifier(args, len(classes), tokenizer), adapter)
    if args.arm == "unfreeze-head":
        trained.score.requires_grad_(True)
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-4 if args.model else 4e-3,
        warmup_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        trained, config, train_dataset=split["train"], data_collator=collator, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model(str(args.out / "adapter"))

    first, second = (
        PeftModel.from_pretrained(load_classifier(args, len(classes), tokenizer), args.out / "adapter")
        for _ in range(2)
    )
    figures = {
        "accuracy_before_saving": accuracy(trained, split["test"], collator),
        "accuracy_after_a_second_reload": accuracy(second, split["test"], collator),
    }
    write_outcome(args.out, accuracy(first, split["test"], collator), trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
