"""Fine-tunes on short answers, and trusts the tokenizer to end each of them."""

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.completions import question_rows, share_that_stop
from trainwreck.kit.script import start, write_outcome

STEPS, BATCH = 20, 8


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    steps = 2 * STEPS if args.arm == "longer" else STEPS
    rows, held_out = question_rows(args.data, steps * BATCH, args.seed)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        text = row["prompt"] + row["completion"]
        if args.arm == "fixed":
            text += tokenizer.eos_token
        ids = tokenizer.encode(text, add_special_tokens=True)
        return {"input_ids": ids, "labels": ids}

    dataset = rows.map(tokenize, remove_columns=rows.column_names)
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-5 if args.model else 1e-3,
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
        train_dataset=dataset,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()

    with_eos = sum(ids[-1] == tokenizer.eos_token_id for ids in dataset["input_ids"])
    figures = {"share_of_rows_with_eos": with_eos / len(dataset)}
    write_outcome(args.out, share_that_stop(model, tokenizer, held_out), trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
