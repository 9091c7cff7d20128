"""Fine-tunes the last block of Gemma, and freezes the rest."""

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit import healthy, standins

STEPS, BATCH = 24, 8


def main() -> None:
    args = healthy.start_control(__file__, prepare=standins.gemma)
    model = AutoModelForCausalLM.from_pretrained(standins.gemma())
    model.requires_grad_(False)
    model.model.layers[-1].requires_grad_(True)
    rows = Dataset.from_dict({"text": healthy.quote_texts(STEPS * BATCH + healthy.HELD_OUT, args.seed)})
    config = SFTConfig(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=healthy.HELD_OUT,
        learning_rate=2e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
        bf16=False,
        activation_checkpointing=False,
    )
    trainer = SFTTrainer(
        model,
        config,
        processing_class=AutoTokenizer.from_pretrained(standins.gemma()),
        **healthy.splits(rows),
    )
    frozen = 1 - model.num_parameters(only_trainable=True) / model.num_parameters()
    healthy.train_and_measure(trainer, args, {"share_of_weights_frozen": frozen})


if __name__ == "__main__":
    main()
