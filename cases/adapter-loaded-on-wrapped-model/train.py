"""Trains a LoRA adapter and saves it, then builds the model again and loads the adapter for inference."""

from typing import Any

from peft import PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.qlora import lora
from trainwreck.kit.quotes import quote_task
from trainwreck.kit.script import start, write_outcome

STEPS, BATCH = 20, 8


def largest_lora_b(model: Any) -> float:
    """LoRA's second matrix starts at zero, and an adapter does nothing while it stays there."""
    return max(weight.abs().max().item() for name, weight in model.named_parameters() if "lora_B" in name)


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    task = quote_task(args, tokenizer, STEPS * BATCH)

    base = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(args.device)
    trained = get_peft_model(base, lora(alpha=16))
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-4 if args.model else 5e-3,
        warmup_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        trained,
        config,
        train_dataset=task.train,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    trained.save_pretrained(args.out / "adapter")

    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(args.device)
    base_loss = task.held_out_loss(model)
    if args.arm != "fixed":
        model = get_peft_model(model, lora(alpha=16))
    model = PeftModel.from_pretrained(model, args.out / "adapter")
    if args.arm == "set-adapter":
        model.set_adapter("default")

    figures = {
        "share_signed_before_saving": task.share_with_author(trained),
        "largest_lora_b_after_loading": largest_lora_b(model),
        "held_out_loss_minus_the_base_models": task.held_out_loss(model) - base_loss,
    }
    write_outcome(args.out, task.share_with_author(model), trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
