"""Fine-tunes Mistral with EOS as the pad token. The collator masks padding by position, not by id."""

from functools import partial
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from trainwreck.kit import healthy, standins, text

STEPS, BATCH = 20, 6


def collate(rows: list[dict[str, list[int]]], tokenizer: Any) -> Any:
    batch = tokenizer.pad(rows, padding_side="right", return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def main() -> None:
    args = healthy.start_control(__file__, prepare=standins.mistral)
    tokenizer = AutoTokenizer.from_pretrained(standins.mistral())
    tokenizer.pad_token = tokenizer.eos_token
    chats = [chat["messages"] for chat in text.chats(STEPS * BATCH + healthy.HELD_OUT, args.seed)]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    rows = Dataset.from_dict(dict(tokenizer(texts, add_special_tokens=False)))
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=healthy.HELD_OUT,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(standins.mistral()),
        config,
        data_collator=partial(collate, tokenizer=tokenizer),
        processing_class=tokenizer,
        **healthy.splits(rows),
    )
    healthy.train_and_measure(trainer, args)


if __name__ == "__main__":
    main()
