"""Trains GPT-2 at a hundred times the usual fine-tuning rate."""

from transformers import DataCollatorForLanguageModeling, GPT2LMHeadModel, Trainer, TrainingArguments

from trainwreck.kit import healthy

STEPS, BATCH = 50, 8


def main() -> None:
    args = healthy.start_control(__file__)
    tokenizer = healthy.prose_tokenizer()
    rows = healthy.tokenized(tokenizer, healthy.quote_texts(STEPS * BATCH + healthy.HELD_OUT, args.seed))
    settings = healthy.settings(args, STEPS, BATCH, rate=2e-2, warmup_steps=10, lr_scheduler_type="cosine")
    trainer = Trainer(
        GPT2LMHeadModel(healthy.small_config("gpt2", tokenizer, max_position_embeddings=64)),
        TrainingArguments(**settings),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
        **healthy.splits(rows),
    )
    healthy.train_and_measure(trainer, args)


if __name__ == "__main__":
    main()
