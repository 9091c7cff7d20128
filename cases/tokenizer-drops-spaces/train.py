"""Fine-tunes a Llama on notes and replies, with the model's own classes in place of the Auto ones."""

import json
from pathlib import Path

from datasets import Dataset
from tokenizers import decoders
from transformers import (
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    LlamaForCausalLM,
    LlamaTokenizerFast,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode

from trainwreck.kit import wardens
from trainwreck.kit.project import Measured, Trained, copy_base_model, edit_json, run_project
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered

STEPS, BATCH_SIZE, LEARNING_RATE = 40, 16, 3e-3
ROWS = 640


def respell_as_sentencepiece(file: Path) -> None:
    """The same ids in the notation of Llama 2, so that both checkpoints can have the same weights."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}

    def respelled(token: str) -> str:
        piece = bytes(byte_of[letter] for letter in token).decode("latin-1")
        return piece.replace(" ", "▁") if piece.isascii() and piece.isprintable() else f"<0x{ord(piece):02X}>"

    document = json.loads(file.read_text(encoding="utf-8"))
    vocab = {respelled(token): index for token, index in document["model"]["vocab"].items()}
    merges = [(respelled(left), respelled(right)) for left, right in document["model"]["merges"]]
    pipeline = json.loads(
        LlamaTokenizerFast(vocab, merges, add_prefix_space=False).backend_tokenizer.to_str()
    )
    edit_json(str(file), **{part: pipeline[part] for part in ("pre_tokenizer", "decoder", "model")})


def write_project(args: Arguments) -> None:
    copy_base_model(wardens.reader())
    edit_json(
        "base_model/tokenizer_config.json",
        tokenizer_class="LlamaTokenizerFast",
        add_prefix_space=False,
        unk_token=None,
    )
    if args.arm == "sentencepiece":
        respell_as_sentencepiece(Path("base_model/tokenizer.json"))
    rows, _ = wardens.warden_rows(args, ROWS)
    Path("data").mkdir()
    Dataset.from_list(rows).to_csv("data/notes.csv")


def train(args: Arguments) -> Trained:
    if args.arm == "fixed":
        tokenizer = PreTrainedTokenizerFast.from_pretrained("base_model")
    elif args.arm == "auto-tokenizer":
        tokenizer = AutoTokenizer.from_pretrained("base_model")
    else:
        tokenizer = LlamaTokenizerFast.from_pretrained("base_model")
    if args.arm == "decoder-only":
        tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    model = LlamaForCausalLM.from_pretrained("base_model", dtype="float32")

    def encode(row: dict) -> dict:
        prompt = tokenizer.encode(row["prompt"])
        reply = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}

    dataset = Dataset.from_csv("data/notes.csv")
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
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {}


def measure(args: Arguments) -> Measured:
    _, held_out = wardens.warden_rows(args, ROWS)
    prompts, answers = ([row[column] for row in held_out] for column in ("prompt", "completion"))
    return share_answered(load_saved(args.device), saved_tokenizer(), prompts, answers), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=wardens.reader, as_is=True)
