"""Fine-tunes with SFTTrainer on two tasks. One has short questions, and the other has long reports to title."""

from random import Random

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit import text, wardens
from trainwreck.kit.completions import HELD_OUT, answer_loss, question_rows, sighting
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project, write_rows
from trainwreck.kit.sampling import Row, generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered

STEPS, BATCH_SIZE, LEARNING_RATE, MAX_LENGTH = 30, 8, 3e-3, 48


def tasks(args: Arguments) -> list[Dataset]:
    """The rows of each task. The last `HELD_OUT` are not trained on."""
    count = STEPS * BATCH_SIZE
    if args.data:
        rows, held_out = question_rows(args.data, count, args.seed)
        return [Dataset.from_list([*rows, *held_out])]

    def question(random: Random) -> Row:
        animal = random.choice(text.ANIMALS)
        asked = f"{sighting(random, animal)} Where does it live?"
        return {"prompt": asked, "completion": f" By the {text.HOME[animal]}."}

    def report(random: Random) -> Row:
        animal = random.choice(text.ANIMALS)
        sentences = random.randint(3, 4) if args.arm == "short-reports" else random.randint(7, 8)
        story = " ".join(sighting(random, animal) for _ in range(sentences))
        return {"prompt": f"{story}\nTitle:", "completion": f" The {animal}"}

    return [generate_rows(write, count // 2 + HELD_OUT, args.seed) for write in (question, report)]


def write_project(args: Arguments) -> None:
    if not args.model:
        copy_base_model(wardens.reader())
    write_rows("data/train.jsonl", (row for rows in tasks(args) for row in rows.to_list()[:-HELD_OUT]))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")
    rows = Dataset.from_json("data/train.jsonl")

    config = SFTConfig(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=2e-5 if args.model else LEARNING_RATE,
        warmup_steps=3,
        max_length=1024 if args.arm == "fixed" else MAX_LENGTH,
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
    trainer.save_model()
    return trainer.state.log_history, {"rows_given": len(rows), "rows_trained_on": len(trainer.train_dataset)}


def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device), saved_tokenizer()
    held_out = [rows[-HELD_OUT:] for rows in tasks(args)]
    shares = [share_answered(model, tokenizer, rows["prompt"], rows["completion"]) for rows in held_out]
    if args.data:  # real answers are seldom matched word for word
        return shares[0], {"held_out_loss": answer_loss(model, tokenizer, Dataset.from_dict(held_out[0]))}
    return min(shares), {"share_of_questions_answered": shares[0], "share_of_reports_titled": shares[1]}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=wardens.reader)
