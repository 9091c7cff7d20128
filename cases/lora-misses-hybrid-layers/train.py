"""Trains a LoRA adapter on an LFM2 to say where an animal spends the winter."""

from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit import hybrid, wardens, winter
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project
from trainwreck.kit.sampling import generate_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered

STEPS, BATCH_SIZE, LEARNING_RATE, LORA_RANK = 50, 16, 6e-3, 8
ROWS, HELD_OUT = 800, 96


def notes(seed: int) -> Dataset:
    return generate_rows(winter.write_note, ROWS + HELD_OUT, seed)


def base_models() -> tuple[Path, Path]:
    return hybrid.lfm2(), wardens.reader()


def write_project(args: Arguments) -> None:
    copy_base_model(wardens.reader() if args.arm == "llama" else hybrid.lfm2())
    Path("data").mkdir()
    notes(args.seed).select(range(ROWS)).to_parquet("data/train.parquet")


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForCausalLM.from_pretrained("base_model", dtype="float32")
    adapter = LoraConfig(
        r=4 * LORA_RANK if args.arm == "higher-rank" else LORA_RANK,
        lora_alpha=2 * LORA_RANK,
        target_modules="all-linear"
        if args.arm == "fixed"
        else ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        task_type="CAUSAL_LM",
    )

    config = SFTConfig(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        warmup_steps=3,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    rows = Dataset.from_parquet("data/train.parquet")
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer, peft_config=adapter)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {
        "layers_with_an_adapter": len(trainer.model.targeted_module_names),
        "last_training_loss": trainer.state.log_history[-2]["loss"],
    }


def measure(args: Arguments) -> Measured:
    held_out = notes(args.seed)[ROWS:]
    model, tokenizer = load_saved(args.device), saved_tokenizer()
    return share_answered(model, tokenizer, held_out["prompt"], held_out["completion"]), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=base_models, as_is=True)
