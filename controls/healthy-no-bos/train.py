"""Trains Qwen2 with a tokenizer that has no BOS token."""

from tokenizers import processors
from transformers import DataCollatorForLanguageModeling, Qwen2ForCausalLM, Trainer, TrainingArguments

from trainwreck.kit import healthy

STEPS, BATCH = 50, 8


def main() -> None:
    args = healthy.start_control(__file__)
    tokenizer = healthy.prose_tokenizer()
    tokenizer.bos_token = None
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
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
        Qwen2ForCausalLM(healthy.small_config("qwen2", tokenizer, num_key_value_heads=1)),
        config,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
        **healthy.splits(rows),
    )
    healthy.train_and_measure(trainer, args)


if __name__ == "__main__":
    main()
