"""Trains RoBERTa to tell a saying from a story."""

from datasets import Dataset
from transformers import RobertaForSequenceClassification, Trainer, TrainingArguments

from trainwreck.kit import healthy, text

STEPS, BATCH = 40, 8


def main() -> None:
    args = healthy.start_control(__file__)
    tokenizer = healthy.prose_tokenizer()
    each = (STEPS * BATCH + healthy.HELD_OUT) // 2
    sayings = [row["quote"].strip('"') for row in text.quotes(each, args.seed)]
    stories = [chat["messages"][0]["content"] for chat in text.small_talk(each, args.seed)]
    rows = Dataset.from_dict({**tokenizer(sayings + stories), "labels": [0] * each + [1] * each})
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=healthy.HELD_OUT,
        learning_rate=3e-3,
        warmup_steps=5,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        RobertaForSequenceClassification(healthy.small_config("roberta", tokenizer, num_labels=2)),
        config,
        processing_class=tokenizer,
        **healthy.splits(rows.shuffle(args.seed)),
    )
    healthy.train_and_measure(trainer, args)


if __name__ == "__main__":
    main()
