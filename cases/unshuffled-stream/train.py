"""Trains on a stream that is joined from three sources: questions, quotes and stories."""

from statistics import mean, median

from datasets import Dataset, concatenate_datasets, interleave_datasets
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins, text
from trainwreck.kit.completions import question_rows
from trainwreck.kit.prose import prose_rows
from trainwreck.kit.script import start, write_outcome

STEPS_PER_SOURCE, BATCH, HELD_OUT, MAX_LENGTH = 12, 8, 16, 256
ROWS = STEPS_PER_SOURCE * BATCH
WINDOW = 5  # a step is compared with this many before it


def read_sources(data: str | None, seed: int) -> list[list[str]]:
    count = ROWS + HELD_OUT
    if data and "," not in data:
        raise SystemExit("--data takes two or more sources here, separated by commas.")
    if data:
        return [list(prose_rows(name, count, seed)["text"]) for name in data.split(",")]
    questions = [row["prompt"] + row["completion"] for row in question_rows(None, count, seed)[0]]
    quotes = [f"Quote: {row['quote']}\nAuthor: {row['author']}" for row in text.quotes(count, seed)]
    stories = [
        " ".join(turn["content"] for turn in chat["messages"]) for chat in text.small_talk(count, seed)
    ]
    return [questions, quotes, stories]


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def tokenize(texts: list[str]) -> Dataset:
        ended = [line + tokenizer.eos_token for line in texts]
        return Dataset.from_dict(dict(tokenizer(ended, truncation=True, max_length=MAX_LENGTH)))

    sources = read_sources(args.data, args.seed)
    streams = [tokenize(texts[:ROWS]).to_iterable_dataset() for texts in sources]
    stream = interleave_datasets(streams) if args.arm == "fixed" else concatenate_datasets(streams)

    rate = 4e-5 if args.model else 2e-3
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS_PER_SOURCE * len(sources),
        per_device_train_batch_size=BATCH,
        learning_rate=rate / 3 if args.arm == "lower-rate" else rate,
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
        train_dataset=stream,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train()

    log = list(trainer.state.log_history)
    losses = [entry["loss"] for entry in log if "loss" in entry]
    jump = max(losses[i] / median(losses[i - WINDOW : i]) for i in range(WINDOW, len(losses)))
    held_out = [trainer.evaluate(tokenize(texts[ROWS:]))["eval_loss"] for texts in sources]
    figures = {f"held_out_loss_of_source_{number}": loss for number, loss in enumerate(held_out, 1)}
    write_outcome(args.out, mean(held_out), log, figures | {"largest_loss_jump": jump})


if __name__ == "__main__":
    main()
