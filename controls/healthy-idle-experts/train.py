"""Trains Mixtral with more experts than a small batch can reach."""

from statistics import mean
from typing import Any

from transformers import (
    DataCollatorForLanguageModeling,
    MixtralForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from trainwreck.kit import healthy

STEPS, BATCH, EXPERTS = 45, 4, 16


class IdleExperts(TrainerCallback):
    def __init__(self) -> None:
        self.shares: list[float] = []

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        for layer in model.model.layers:
            gradients = layer.mlp.experts.down_proj.grad.flatten(1)
            self.shares.append((gradients == 0).all(dim=1).float().mean().item())


def main() -> None:
    args = healthy.start_control(__file__)
    tokenizer = healthy.prose_tokenizer()
    rows = healthy.tokenized(tokenizer, healthy.quote_texts(STEPS * BATCH + healthy.HELD_OUT, args.seed))
    config = healthy.small_config(
        "mixtral",
        tokenizer,
        intermediate_size=32,
        num_key_value_heads=1,
        num_local_experts=EXPERTS,
        output_router_logits=True,
        router_aux_loss_coef=0.01,
    )
    idle = IdleExperts()
    settings = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=healthy.HELD_OUT,
        learning_rate=5e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        MixtralForCausalLM(config),
        settings,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
        callbacks=[idle],
        **healthy.splits(rows),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    figures = {"share_of_experts_idle_in_a_step": mean(idle.shares)}
    healthy.write_learning(args, before, after, trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
