"""Fine-tunes on rows whose prompts are masked by hand, batched by the language modelling collator."""

from random import Random

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.completions import IGNORED, answer_loss, encode, question_rows
from trainwreck.kit.script import start, write_outcome

STEPS, BATCH = 20, 8


def with_headers(rows: Dataset, random: Random) -> Dataset:
    """Each prompt starts with an id that nothing can predict, which is a reason to mask it."""
    return rows.map(lambda row: {"prompt": f"{random.randbytes(48).hex()}\n{row['prompt']}"})


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    rows, held_out = question_rows(args.data, STEPS * BATCH, args.seed)
    if not args.data:
        random = Random(args.seed)
        rows, held_out = with_headers(rows, random), with_headers(held_out, random)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    # The language modelling collator cannot pad labels, so the rows are padded beforehand.
    padded = DataCollatorForSeq2Seq(tokenizer, return_tensors="np")([encode(row, tokenizer) for row in rows])
    dataset = Dataset.from_dict(dict(padded))
    if args.arm == "fixed":
        collator = DataCollatorForSeq2Seq(tokenizer)
    else:
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-5 if args.model else 1e-3,
        warmup_steps=4,
        remove_unused_columns=args.arm != "keep-columns",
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
        train_dataset=dataset,
        data_collator=collator,
        processing_class=tokenizer,
    )
    trainer.train()

    figures = {
        "labels_per_row_in_data": (padded["labels"] != IGNORED).sum() / len(dataset),
        "labels_per_row_in_batch": (collator(dataset.to_list())["labels"] != IGNORED).sum().item()
        / len(dataset),
    }
    write_outcome(args.out, answer_loss(model, tokenizer, held_out), trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
