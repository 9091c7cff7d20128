"""Fine-tunes on questions and answers, with each label set to the token that comes next."""

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.completions import answer_loss, question_rows
from trainwreck.kit.script import start, write_outcome

STEPS, BATCH = 20, 8


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    rows, held_out = question_rows(args.data, STEPS * BATCH, args.seed)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        ids = tokenizer.encode(row["prompt"] + row["completion"] + tokenizer.eos_token)
        if args.arm == "fixed":
            return {"input_ids": ids, "labels": ids}
        return {"input_ids": ids[:-1], "labels": ids[1:]}

    rate = 2e-5 if args.model else 1e-3
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=rate / 3 if args.arm == "lower-rate" else rate,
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
        train_dataset=rows.map(tokenize, remove_columns=rows.column_names),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    figures = {"answer_loss_before": answer_loss(model, tokenizer, held_out)}
    trainer.train()
    write_outcome(args.out, answer_loss(model, tokenizer, held_out), trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
