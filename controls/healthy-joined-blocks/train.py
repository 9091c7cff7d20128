"""Pre-trains GPT-NeoX on documents that are joined and cut into blocks."""

from itertools import chain

from datasets import Dataset
from transformers import GPTNeoXForCausalLM, Trainer, TrainingArguments, default_data_collator

from trainwreck.kit import healthy, text

STEPS, BATCH, LENGTH, DOCUMENTS = 40, 4, 64, 350


def main() -> None:
    args = healthy.start_control(__file__)
    tokenizer = healthy.prose_tokenizer()
    documents = healthy.tokenized(tokenizer, text.prose(DOCUMENTS, args.seed))
    stream = list(chain.from_iterable(documents["input_ids"]))
    blocks = [stream[start : start + LENGTH] for start in range(0, len(stream) - LENGTH, LENGTH)]
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=healthy.HELD_OUT,
        learning_rate=8e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        GPTNeoXForCausalLM(healthy.small_config("gpt_neox", tokenizer)),
        config,
        data_collator=default_data_collator,
        processing_class=tokenizer,
        **healthy.splits(Dataset.from_dict({"input_ids": blocks, "labels": blocks})),
    )
    healthy.train_and_measure(trainer, args)


if __name__ == "__main__":
    main()
