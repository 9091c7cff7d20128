"""TODO: say what the script trains, and what is wrong with it."""

from transformers import DataCollatorForLanguageModeling, LlamaForCausalLM, Trainer, TrainingArguments

from trainwreck.kit import healthy
from trainwreck.kit.data import load_rows
from trainwreck.kit.script import start, write_outcome

STEPS, BATCH, MAX_LENGTH = 40, 8, 128


def main() -> None:
    args = start(__file__)
    # TODO: load the model and the data that the failure needs, and honour --model and --data.
    if args.model:
        raise SystemExit("This case builds its own model, and takes no --model.")
    rows = STEPS * BATCH + healthy.HELD_OUT
    texts = healthy.quote_texts(rows, args.seed)
    if args.data:
        texts = [text[:MAX_LENGTH] for text in load_rows(args.data, ["text"])[:rows]["text"]]
    tokenizer = healthy.prose_tokenizer()
    model = LlamaForCausalLM(healthy.small_config("llama", tokenizer))

    # TODO: replace this example, a rate that is far too low, with the report's fault and its fix.
    rate = 5e-3 if args.arm == "fixed" else 1e-7
    batch = 2 * BATCH if args.arm == "larger-batch" else BATCH

    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=healthy.HELD_OUT,
        learning_rate=rate,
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
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
        **healthy.splits(healthy.tokenized(tokenizer, texts)),
    )
    trainer.train()

    # TODO: measure the harm that the reporter cared about, with no detector.
    write_outcome(args.out, trainer.evaluate()["eval_loss"], trainer.state.log_history)


if __name__ == "__main__":
    main()
