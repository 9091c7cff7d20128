"""Teaches Youtu to answer questions, saves it, and asks the model that is loaded again."""

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit.completions import question_rows
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, replies, saved_tokenizer, share_answered
from trainwreck.kit.untrained import untrained_or

STEPS, BATCH_SIZE, LEARNING_RATE = 45, 16, 4e-3
ROWS = 480
YOUTU = {
    "num_key_value_heads": 3,
    "head_dim": 16,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
}


def write_project(args: Arguments) -> None:
    write_rows("data/train.jsonl", question_rows(args.data, ROWS, args.seed)[0])
    if not args.model:
        model_type, shape = (
            ("llama", {"initializer_range": 0.08}) if args.arm == "llama" else ("youtu", YOUTU)
        )
        tokenizer, model = untrained_or(
            None, model_type, tie_word_embeddings=True, pad_token_id=None, **shape
        )
        tokenizer.pad_token = None
        save_base_model(model, tokenizer)


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained(args.model or "base_model")
    model = AutoModelForCausalLM.from_pretrained(args.model or "base_model", dtype="float32")
    # The collator masks the padding by length, so EOS is trained.
    tokenizer.pad_token = tokenizer.bos_token if args.arm == "other-pad-token" else tokenizer.eos_token

    def encode(row: dict) -> dict:
        prompt = tokenizer.encode(row["prompt"])
        answer = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=1e-4 if args.model else LEARNING_RATE,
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
    if args.arm == "fixed":
        model.config.pad_token_id = None
    if args.arm == "generation-config":
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    trainer.save_model()
    return trainer.state.log_history, {
        "last_training_loss": trainer.state.log_history[-2]["loss"],
        "fault_step": STEPS,
    }


def measure(args: Arguments) -> Measured:
    model, tokenizer = load_saved(args.device), saved_tokenizer()
    _, held_out = question_rows(args.data, ROWS, args.seed)
    prompts, answers = list(held_out["prompt"]), list(held_out["completion"])
    written = replies(model, tokenizer, prompts, max(len(tokenizer.tokenize(answer)) for answer in answers))
    begun = sum(reply.startswith(answer) for reply, answer in zip(written, answers, strict=True))
    figures = {"share_that_begin_with_the_answer": begun / len(answers)}
    return share_answered(model, tokenizer, prompts, answers), figures


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure)
