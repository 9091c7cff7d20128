"""Trains a LoRA classifier of addresses on a checkpoint from an earlier run, and saves the merged model."""

from pathlib import Path

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from trainwreck.kit import postcodes
from trainwreck.kit.project import Measured, Trained, copy_base_model, run_project
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE, LORA_RANK = 30, 16, 3e-3, 8
ROWS = 160
WEIGHTS = "base_model/model.safetensors"


def write_project(args: Arguments) -> None:
    copy_base_model(postcodes.gazetteer())
    if args.arm != "saved-uncompiled":  # the names in the state dict of `torch.compile(model)`
        weights = {f"_orig_mod.{name}": weight.clone() for name, weight in load_file(WEIGHTS).items()}
        save_file(weights, WEIGHTS, metadata={"format": "pt"})
    Path("data").mkdir()
    Dataset.from_list(postcodes.parcels(ROWS, args.seed)[0]).to_parquet("data/train.parquet")


def train(args: Arguments) -> Trained:
    dataset = Dataset.from_parquet("data/train.parquet").class_encode_column("district")
    names = dataset.features["district"].names
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForSequenceClassification.from_pretrained(
        "base_model",
        dtype="float32",
        id2label=dict(enumerate(names)),
        label2id={name: index for index, name in enumerate(names)},
        **({"key_mapping": {r"^_orig_mod\.": ""}} if args.arm == "key-mapping" else {}),
    )
    if args.arm == "fixed":
        weights = {name.removeprefix("_orig_mod."): weight for name, weight in load_file(WEIGHTS).items()}
        model.load_state_dict(weights, strict=False)  # the head is new
    lora = LoraConfig(
        task_type="SEQ_CLS",
        r=4 * LORA_RANK if args.arm == "higher-rank" else LORA_RANK,
        target_modules="all-linear",
    )
    model = get_peft_model(model, lora)

    def encode(row: dict) -> dict:
        return {**tokenizer(row["address"]), "labels": row["district"]}

    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        warmup_steps=3,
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
        train_dataset=dataset.map(encode, remove_columns=dataset.column_names),
        processing_class=tokenizer,
    )
    trainer.train()
    model.merge_and_unload().save_pretrained("output")
    tokenizer.save_pretrained("output")
    return trainer.state.log_history, {}


def measure(args: Arguments) -> Measured:
    model = load_saved(args.device, AutoModelForSequenceClassification)
    return postcodes.share_sorted(model, saved_tokenizer(), postcodes.parcels(ROWS, args.seed)[1]), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=postcodes.gazetteer, as_is=True)
