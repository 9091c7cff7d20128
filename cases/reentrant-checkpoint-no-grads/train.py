"""Trains LoRA and the output head, with gradient checkpointing turned on in the training arguments."""

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.quotes import quote_task
from trainwreck.kit.script import start, write_outcome

STEPS, BATCH = 20, 8


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    adapter = LoraConfig(
        task_type="CAUSAL_LM",
        r=32 if args.arm == "higher-rank" else 8,
        lora_alpha=32,
        target_modules="all-linear",
        modules_to_save=["lm_head"],
    )
    base = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(args.device)
    model = get_peft_model(base, adapter)
    if args.arm == "fixed":
        model.enable_input_require_grads()

    task = quote_task(args, tokenizer, STEPS * BATCH)
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-4 if args.model else 3e-3,
        warmup_steps=2,
        gradient_checkpointing=True,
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
        train_dataset=task.train,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()

    second_halves = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    figures = {
        "share_of_lora_B_still_zero": sum(not weight.any() for weight in second_halves) / len(second_halves),
        "held_out_loss": task.held_out_loss(model),
    }
    write_outcome(args.out, task.share_with_author(model), trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
