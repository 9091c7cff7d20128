"""Trains DeepSeek-V3.2 to answer questions, on batches that are flattened in place of padded."""

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit.completions import question_rows
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered
from trainwreck.kit.untrained import untrained_or

STEPS, BATCH_SIZE, LEARNING_RATE = 50, 12, 3e-3
ROWS = 600
SHAPE = {
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.06,
}
ATTENTION = {
    "head_dim": 16,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
}
INDEXER = {"index_head_dim": 32, "index_n_heads": 2}


def write_project(args: Arguments) -> None:
    write_rows("data/train.jsonl", question_rows(args.data, ROWS, args.seed)[0])
    if not args.model:
        model_type, indexer = (
            ("deepseek_v3", {}) if args.arm == "dense-attention" else ("deepseek_v32", INDEXER)
        )
        save_base_model(*untrained_or(None, model_type, **SHAPE, **ATTENTION, **indexer))


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model")
    model = AutoModelForCausalLM.from_pretrained(
        args.model or "base_model",
        dtype="float32",
        **({"attn_implementation": "eager"} if args.arm == "eager-attention" else {}),
    )

    def encode(row: dict) -> dict:
        prompt = tokenizer.encode(row["prompt"])
        answer = tokenizer.encode(row["completion"] + tokenizer.eos_token, add_special_tokens=False)
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=4e-5 if args.model else LEARNING_RATE,
        warmup_steps=4,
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
        train_dataset=[encode(row) for row in Dataset.from_json("data/train.jsonl")],
        data_collator=DataCollatorForSeq2Seq(tokenizer)
        if args.arm == "fixed"
        else DataCollatorWithFlattening(),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {"last_logged_loss": trainer.state.log_history[-2]["loss"]}


def measure(args: Arguments) -> Measured:
    _, held_out = question_rows(args.data, ROWS, args.seed)
    prompts, answers = list(held_out["prompt"]), list(held_out["completion"])
    return share_answered(load_saved(args.device), saved_tokenizer(), prompts, answers), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure)
