"""Tunes an adapter on Gemma with DPO, to prefer sayings that are set by the water."""

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from trainwreck.kit import healthy, standins, text

STEPS, BATCH = 15, 4
WATERS = ("river", "marsh", "pond", "lake")


def preference_rows(count: int, seed: int) -> Dataset:
    quotes = text.quotes(6 * count, seed)
    wet = [row for row in quotes if any(water in row["quote"] for water in WATERS)]
    dry = [row for row in quotes if row not in wet]
    return Dataset.from_list(
        [
            {"prompt": "Quote of the day:", "chosen": f" {good['quote']}", "rejected": f" {bad['quote']}"}
            for good, bad in zip(wet[:count], dry[:count], strict=True)
        ]
    )


def main() -> None:
    args = healthy.start_control(__file__, prepare=standins.gemma)
    config = DPOConfig(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=healthy.HELD_OUT,
        learning_rate=8e-3,
        warmup_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
        bf16=False,
        activation_checkpointing=False,
    )
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(standins.gemma()),
        args=config,
        processing_class=AutoTokenizer.from_pretrained(standins.gemma()),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        **healthy.splits(preference_rows(STEPS * BATCH + healthy.HELD_OUT, args.seed)),
    )
    healthy.train_and_measure(trainer, args)


if __name__ == "__main__":
    main()
