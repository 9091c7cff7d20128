"""Trains Llama to the middle of its schedule, stops, and resumes from the checkpoint."""

from typing import Any

from transformers import (
    DataCollatorForLanguageModeling,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from trainwreck.kit import healthy

STEPS, STOP_AT, BATCH = 40, 20, 8


class Preempt(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == STOP_AT:
            control.should_save = control.should_training_stop = True


def main() -> None:
    args = healthy.start_control(__file__)
    tokenizer = healthy.prose_tokenizer()
    rows = healthy.tokenized(tokenizer, healthy.quote_texts(STEPS * BATCH + healthy.HELD_OUT, args.seed))

    def new_trainer(*callbacks: TrainerCallback) -> Trainer:
        config = TrainingArguments(
            output_dir=str(args.out / "trainer"),
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=healthy.HELD_OUT,
            learning_rate=5e-3,
            warmup_steps=5,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            seed=args.seed,
            use_cpu=args.device == "cpu",
        )
        return Trainer(
            LlamaForCausalLM(healthy.small_config("llama", tokenizer)),
            config,
            data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
            processing_class=tokenizer,
            callbacks=list(callbacks),
            **healthy.splits(rows),
        )

    first = new_trainer(Preempt())
    before = first.evaluate()["eval_loss"]
    first.train()

    second = new_trainer()
    second.train(resume_from_checkpoint=True)
    after = second.evaluate()["eval_loss"]
    healthy.write_learning(args, before, after, second.state.log_history)


if __name__ == "__main__":
    main()
