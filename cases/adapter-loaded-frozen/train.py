"""Trains a LoRA adapter on chats and saves it. A second stage loads it and goes on to teach it a new format."""

from datasets import Dataset
from peft import PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins, text
from trainwreck.kit.labels import labelled
from trainwreck.kit.measure import adapter_weights
from trainwreck.kit.qlora import lora
from trainwreck.kit.quotes import quote_task
from trainwreck.kit.script import start, write_outcome
from trainwreck.kit.tokenizer import CHAT_TEMPLATE

FIRST_STEPS, STEPS, BATCH = 3, 20, 8


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE

    def train(model: PeftModel, rows: Dataset, checkpointing: bool) -> Trainer:
        config = TrainingArguments(
            output_dir=str(args.out / "trainer"),
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            learning_rate=2e-4 if args.model else 5e-3,
            warmup_steps=2,
            gradient_checkpointing=checkpointing,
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
            train_dataset=rows,
            data_collator=DataCollatorForSeq2Seq(tokenizer),
            processing_class=tokenizer,
        )
        trainer.train()
        return trainer

    chats = [chat["messages"] for chat in text.chats(FIRST_STEPS * BATCH, args.seed)]
    rows = labelled(tokenizer.apply_chat_template(chats, return_dict=False))
    base = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(args.device)
    first = get_peft_model(base, lora(alpha=16))
    train(first, rows, checkpointing=False)
    first.save_pretrained(args.out / "adapter")

    base = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(args.device)
    model = PeftModel.from_pretrained(base, args.out / "adapter", is_trainable=args.arm == "fixed")
    if args.arm == "train-mode":
        model.train()
    loaded = adapter_weights(model)
    task = quote_task(args, tokenizer, STEPS * BATCH)
    # Checkpointing makes the embeddings' output require a gradient, so backward raises no error.
    trainer = train(model, task.train, checkpointing=True)

    figures = {
        "trainable_parameters": model.get_nb_trainable_parameters()[0],
        "largest_change_of_a_weight": (adapter_weights(model) - loaded).abs().max().item(),
        "held_out_loss": task.held_out_loss(model),
    }
    write_outcome(args.out, task.share_with_author(model), trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
