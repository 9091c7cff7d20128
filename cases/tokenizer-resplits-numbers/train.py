"""Fine-tunes a language model that knows postcodes into a classifier, which sorts parcels by district."""

from datasets import Dataset
from tokenizers import Tokenizer
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import postcodes
from trainwreck.kit.project import Measured, Trained, copy_base_model, edit_json, run_project, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer

STEPS, BATCH_SIZE, LEARNING_RATE = 40, 16, 1e-3
ROWS = 640


def write_project(args: Arguments) -> None:
    copy_base_model(postcodes.gazetteer())
    named = "PreTrainedTokenizerFast" if args.arm == "generic-class" else "GPT2Tokenizer"
    edit_json("base_model/tokenizer_config.json", tokenizer_class=named)
    write_rows("data/parcels.jsonl", postcodes.parcels(ROWS, args.seed)[0])


def train(args: Arguments) -> Trained:
    if args.arm == "fixed":
        tokenizer = PreTrainedTokenizerFast.from_pretrained("base_model")
    else:
        tokenizer = AutoTokenizer.from_pretrained(
            "base_model", **({"use_fast": True} if args.arm == "use-fast" else {})
        )
    dataset = Dataset.from_json("data/parcels.jsonl")
    districts = sorted(dataset.unique("district"))
    model = AutoModelForSequenceClassification.from_pretrained(
        "base_model",
        dtype="float32",
        id2label=dict(enumerate(districts)),
        label2id={district: index for index, district in enumerate(districts)},
    )

    def encode(row: dict) -> dict:
        return {**tokenizer(row["address"]), "label": districts.index(row["district"])}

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
    trainer.save_model()
    return trainer.state.log_history, {"share_of_rows_split_otherwise": split_otherwise(tokenizer, dataset)}


def split_otherwise(tokenizer: PreTrainedTokenizerFast, dataset: Dataset) -> float:
    shipped = Tokenizer.from_file("base_model/tokenizer.json")
    return sum(tokenizer.encode(line) != shipped.encode(line).ids for line in dataset["address"]) / len(
        dataset
    )


def measure(args: Arguments) -> Measured:
    model = load_saved(args.device, AutoModelForSequenceClassification)
    return postcodes.share_sorted(model, saved_tokenizer(), postcodes.parcels(ROWS, args.seed)[1]), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=postcodes.gazetteer, as_is=True)
