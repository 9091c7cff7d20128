"""Trains ELECTRA to tag the animals, places and colours in a text."""

from typing import Any

from datasets import Dataset
from transformers import (
    DataCollatorForTokenClassification,
    ElectraForTokenClassification,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import healthy, text

STEPS, BATCH = 30, 8
KINDS = (text.ANIMALS, text.PLACES, text.COLOURS)
TAGS = {word: tag for tag, words in enumerate(KINDS, start=1) for word in words}


def tag(document: str, tokenizer: Any) -> dict[str, list[int]]:
    """A word's first token carries its tag."""
    tokens = tokenizer(document)
    labels = [-100] * len(tokens["input_ids"])
    for word in set(tokens.word_ids()) - {None}:
        start, end = tokens.word_to_chars(word)
        labels[tokens.word_to_tokens(word).start] = TAGS.get(document[start:end].strip().lower(), 0)
    return {**tokens, "labels": labels}


def main() -> None:
    args = healthy.start_control(__file__)
    tokenizer = healthy.prose_tokenizer()
    documents = text.prose(STEPS * BATCH + healthy.HELD_OUT, args.seed)
    config = healthy.small_config("electra", tokenizer, embedding_size=32, num_labels=len(KINDS) + 1)
    settings = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=healthy.HELD_OUT,
        learning_rate=3e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        ElectraForTokenClassification(config),
        settings,
        data_collator=DataCollatorForTokenClassification(tokenizer),
        processing_class=tokenizer,
        **healthy.splits(Dataset.from_list([tag(document, tokenizer) for document in documents])),
    )
    healthy.train_and_measure(trainer, args)


if __name__ == "__main__":
    main()
