"""Trains BERT to restore masked tokens."""

from transformers import BertForMaskedLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments

from trainwreck.kit import healthy

STEPS, BATCH = 40, 12


def main() -> None:
    args = healthy.start_control(__file__)
    tokenizer = healthy.prose_tokenizer()
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    rows = healthy.tokenized(tokenizer, healthy.quote_texts(STEPS * BATCH + healthy.HELD_OUT, args.seed))
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=healthy.HELD_OUT,
        learning_rate=5e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        BertForMaskedLM(healthy.small_config("bert", tokenizer)),
        config,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15),
        processing_class=tokenizer,
        **healthy.splits(rows),
    )
    healthy.train_and_measure(trainer, args)


if __name__ == "__main__":
    main()
