"""Trains GPT-2 at a hundred times the usual fine-tuning rate."""

from transformers import DataCollatorForLanguageModeling, GPT2LMHeadModel, Trainer, TrainingArguments

from trainwreck.kit import healthy

STEPS, BATCH = 50, 8


def main() -> None:
    args = healthy.start_control(__file__)
    tokenizer = healthy.prose_tokenizer()
    rows = healthy.tokenized(tokenizer, healthy.quote_texts(STEPS * BATCH + healthy.HELD_OUT, args.seed))
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=healthy.HELD_OUT,
        learning_rate=2e-2,
        warmup_steps=10,
        lr_scheduler_type="cosine",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        GPT2LMHeadModel(healthy.small_config("gpt2", tokenizer, max_position_embeddings=64)),
        config,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
        **healthy.splits(rows),
    )
    healthy.train_and_measure(trainer, args)


if __name__ == "__main__":
    main()
