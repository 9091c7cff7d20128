"""Fine-tunes on questions and answers that end in EOS, with EOS as the pad token too."""

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.completions import question_rows, share_that_stop
from trainwreck.kit.script import start, write_outcome

STEPS, BATCH = 20, 8


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    rows, held_out = question_rows(args.data, STEPS * BATCH, args.seed)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    if args.arm != "fixed":
        tokenizer.pad_token = tokenizer.eos_token
    elif tokenizer.pad_token == tokenizer.eos_token:  # a `--model` that has no pad token of its own
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
        model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size))

    ending = tokenizer.eos_token * (2 if args.arm == "two-eos" else 1)
    dataset = rows.map(
        lambda row: tokenizer(row["prompt"] + row["completion"] + ending), remove_columns=rows.column_names
    )
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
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
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train()

    labels = trainer.data_collator(dataset.to_list())["labels"]
    figures = {"eos_labels_per_row": (labels == tokenizer.eos_token_id).sum().item() / len(dataset)}
    write_outcome(args.out, share_that_stop(model, tokenizer, held_out), trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
