"""Fine-tunes with SFTTrainer on two tasks. One has short questions, and the other has long reports to title."""

from random import Random

from datasets import Dataset, concatenate_datasets
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit import standins, text
from trainwreck.kit.completions import answer_loss, question_rows, sighting
from trainwreck.kit.script import start, write_outcome

STEPS, BATCH = 20, 8
SHORT_LIMIT, LONG_LIMIT = 32, 1024


def reports(count: int, random: Random) -> Dataset:
    def write(animal: str) -> dict[str, str]:
        report = " ".join(sighting(random, animal) for _ in range(5))
        return {"prompt": f"{report}\nTitle:", "completion": f" The story of the {animal}"}

    return Dataset.from_list([write(random.choice(text.ANIMALS)) for _ in range(count)])


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    count = STEPS * BATCH
    rows, held_out = question_rows(args.data, count if args.data else count // 2, args.seed)
    if not args.data:
        random = Random(args.seed)
        rows = concatenate_datasets([rows, reports(count // 2, random)])
        held_out = reports(len(held_out), random)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    config = SFTConfig(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-5 if args.model else 1e-3,
        warmup_steps=4,
        max_length=LONG_LIMIT if args.arm == "fixed" else SHORT_LIMIT,
        completion_only_loss=args.arm != "full-sequence",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
        bf16=False,
        activation_checkpointing=False,
    )
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()

    figures = {"rows_given": len(rows), "rows_trained_on": len(trainer.train_dataset)}
    write_outcome(args.out, answer_loss(model, tokenizer, held_out), trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
