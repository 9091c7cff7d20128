"""Fine-tunes in two runs, on chats and then on quotes. Each resumes if it finds a checkpoint."""

from typing import Any

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

from trainwreck.kit import healthy, standins, text
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer
from trainwreck.kit.text_loss import loss_per_word

STEPS, BATCH_SIZE, LEARNING_RATE = 20, 8, 1e-3


def write_project(args: Arguments) -> None:
    copy_base_model(standins.mistral())
    count = STEPS * BATCH_SIZE
    chats = ["\n".join(turn["content"] for turn in chat["messages"]) for chat in text.chats(count, args.seed)]
    write_rows("data/chats.jsonl", ({"text": line} for line in chats))
    write_rows("data/quotes.jsonl", ({"text": line} for line in healthy.quote_texts(count, args.seed)))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForCausalLM.from_pretrained("base_model")

    def tokenize(row: dict[str, str]) -> Any:
        return tokenizer(row["text"] + tokenizer.eos_token)

    for stage in ("chats", "quotes"):
        config = TrainingArguments(
            output_dir=f"output/checkpoints/{stage}" if args.arm == "fixed" else "output/checkpoints",
            max_steps=STEPS,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            warmup_steps=2,
            logging_steps=1,
            save_strategy="epoch",
            report_to="none",
            disable_tqdm=True,
            seed=args.seed,
            use_cpu=args.device == "cpu",
        )
        trainer = Trainer(
            model,
            config,
            train_dataset=Dataset.from_json(f"data/{stage}.jsonl").map(tokenize, remove_columns="text"),
            data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
            processing_class=tokenizer,
        )
        trainer.train(resume_from_checkpoint=get_last_checkpoint(config.output_dir))
    trainer.save_model("output")
    return trainer.state.log_history, {}


def measure(args: Arguments) -> Measured:
    held_out = healthy.quote_texts(STEPS * BATCH_SIZE + healthy.HELD_OUT, args.seed)[-healthy.HELD_OUT :]
    return loss_per_word(load_saved(args.device), saved_tokenizer(), held_out), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=standins.mistral, as_is=True)
