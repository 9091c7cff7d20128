"""Trains BART to translate."""

from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from trainwreck.kit import healthy
from trainwreck.kit.tokenizer import train_tokenizer
from trainwreck.kit.translation import translation_rows

STEPS, BATCH = 50, 8


def main() -> None:
    args = healthy.start_control(__file__)
    pairs = translation_rows(None, STEPS * BATCH + healthy.HELD_OUT, args.seed)
    tokenizer = train_tokenizer([*pairs["en"], *pairs["de"]])
    end = tokenizer.eos_token
    rows = pairs.map(
        lambda pair: tokenizer(pair["en"] + end, text_target=pair["de"] + end), remove_columns=["en", "de"]
    )
    stack = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    config = BartConfig(
        vocab_size=len(tokenizer),
        d_model=64,
        max_position_embeddings=64,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=tokenizer.eos_token_id,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()},
    )
    model = BartForConditionalGeneration(config)
    settings = Seq2SeqTrainingArguments(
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
    trainer = Seq2SeqTrainer(
        model,
        settings,
        data_collator=DataCollatorForSeq2Seq(tokenizer, model=model),
        processing_class=tokenizer,
        **healthy.splits(rows),
    )
    healthy.train_and_measure(trainer, args)


if __name__ == "__main__":
    main()
