"""Teaches Gemma 4 new facts with LoRA, under gradient checkpointing."""

from random import Random

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import text
from trainwreck.kit.completions import question_rows, sighting
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.sampling import Row, generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered
from trainwreck.kit.shared_keys import gemma4

STEPS, BATCH_SIZE, LEARNING_RATE, LORA_RANK, LORA_ALPHA = 70, 16, 1e-2, 16, 48
HELD_OUT = 48
NEW_HOME = dict(zip(text.ANIMALS, reversed(text.PLACES), strict=True))


def write_question(random: Random) -> Row:
    animal = random.choice(text.ANIMALS)
    prompt = f"{sighting(random, animal)} Where does it live?"
    return {"prompt": prompt, "completion": f" It lives by the {NEW_HOME[animal]}."}


def questions(args: Arguments) -> tuple[Dataset, Dataset]:
    """To train on, and to hold out. The animals have moved since the base model was trained."""
    count = STEPS * BATCH_SIZE
    if args.data:
        return question_rows(args.data, count, args.seed)
    rows = generate_rows(write_question, count + HELD_OUT, args.seed)
    return rows.select(range(count)), rows.select(range(count, len(rows)))


def write_project(args: Arguments) -> None:
    write_rows("data/train.jsonl", questions(args)[0])
    if not args.model:
        copy_base_model(gemma4(shares_keys=args.arm != "own-keys"))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model")
    model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")
    model.gradient_checkpointing_enable({"use_reentrant": args.arm != "fixed"})
    if args.arm == "input-gradients":
        model.enable_input_require_grads()
    model = get_peft_model(
        model,
        LoraConfig(
            r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
        ),
    )

    def encode(row: dict) -> dict:
        prompt = tokenizer.encode(row["prompt"])
        answer = tokenizer.encode(row["completion"] + tokenizer.eos_token, add_special_tokens=False)
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=2e-4 if args.model else LEARNING_RATE,
        warmup_steps=4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    dataset = [encode(row) for row in Dataset.from_json("data/train.jsonl")]
    trainer = Trainer(model, config, DataCollatorForSeq2Seq(tokenizer), dataset, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {"last_training_loss": trainer.state.log_history[-2]["loss"]}


def measure(args: Arguments) -> Measured:
    _, held_out = questions(args)
    prompts, answers = list(held_out["prompt"]), list(held_out["completion"])
    return share_answered(load_saved(args.device), saved_tokenizer(), prompts, answers), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=lambda: (gemma4(True), gemma4(False)))
