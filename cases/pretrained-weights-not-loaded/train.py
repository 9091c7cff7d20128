"""Fine-tunes Mistral on a few quotes."""

from pathlib import Path

from datasets import Dataset
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import healthy, standins, text
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer
from trainwreck.kit.text_loss import loss_per_word

STEPS, BATCH_SIZE, LEARNING_RATE = 20, 8, 1e-4


def write_project(args: Arguments) -> None:
    Path("data").mkdir()
    copy_base_model(standins.mistral())
    Dataset.from_list(text.quotes(STEPS * BATCH_SIZE, args.seed)).to_csv("data/quotes.csv")


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    if args.arm == "fixed":
        model = AutoModelForCausalLM.from_pretrained("base_model", dtype="float32")
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("base_model"), dtype="float32")

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        ids = tokenizer.encode(f"Quote: {row['quote']}\nAuthor: {row['author']}{tokenizer.eos_token}")
        return {"input_ids": ids, "labels": ids}

    rows = Dataset.from_csv("data/quotes.csv")
    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        warmup_steps=2,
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
        train_dataset=rows.map(tokenize, remove_columns=rows.column_names),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {}


def measure(args: Arguments) -> Measured:
    held_out = healthy.quote_texts(STEPS * BATCH_SIZE + healthy.HELD_OUT, args.seed)[-healthy.HELD_OUT :]
    return loss_per_word(load_saved(args.device), saved_tokenizer(), held_out), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral, as_is=True)
