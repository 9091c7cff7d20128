"""Evaluates on two named data sets, and has Trainer load the checkpoint that did best on one of them."""

from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from trainwreck.kit import standins
from trainwreck.kit.plain_tuning import load_causal, settings
from trainwreck.kit.script import start, write_outcome
from trainwreck.kit.signing import signing

STEPS, BATCH, RATE, EVERY = 24, 8, 2e-3, 3
METRIC = "eval_quotes_loss"


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    steps = 2 * STEPS if args.arm == "longer" else STEPS
    tokenizer, model = load_causal(args)
    task = signing(args, tokenizer, steps * BATCH)
    choosing = {
        "eval_strategy": "steps",
        "eval_steps": EVERY,
        "save_strategy": "steps",
        "save_steps": EVERY,
        "save_total_limit": 1,
        "load_best_model_at_end": True,
        "metric_for_best_model": METRIC,
        "greater_is_better": False if args.arm == "fixed" else None,
    }
    trainer = Trainer(
        model,
        TrainingArguments(**settings(args, steps, BATCH, RATE) | choosing),
        train_dataset=task.train,
        eval_dataset={"quotes": task.held_out, "seen": task.train.select(range(BATCH))},
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()

    log = trainer.state.log_history
    losses = [entry[METRIC] for entry in log if METRIC in entry]
    kept = task.held_out_loss(model)
    figures = {
        "step_of_the_kept_checkpoint": int(trainer.state.best_model_checkpoint.rpartition("-")[2]),
        "held_out_loss_of_the_kept_checkpoint": kept,
        "lowest_held_out_loss": min(losses),
    }
    write_outcome(args.out, kept / min(losses), log, figures)


if __name__ == "__main__":
    main()
