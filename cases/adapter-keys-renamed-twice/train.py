"""Trains a LoRA adapter on the language model of a DeepSeek-OCR 2, and merges the saved adapter into the base model."""

from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForImageTextToText,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DeepseekOcr2Config,
    LlavaConfig,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins, wardens
from trainwreck.kit.memorising import load_model
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved, saved_tokenizer, share_answered

STEPS, BATCH_SIZE, LEARNING_RATE, LORA_RANK, LORA_ALPHA = 40, 16, 6e-3, 16, 32
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
OCR_VISION = {
    "sam_config": SMALL | {"image_size": 64, "output_channels": 8, "downsample_channels": [8, 16]},
    "encoder_config": SMALL | {"intermediate_size": 16, "num_key_value_heads": 2, "vocab_size": 8},
}
CLIP_VISION = SMALL | {"intermediate_size": 16, "image_size": 64, "patch_size": 16}


def write_project(args: Arguments) -> None:
    """Both checkpoints have the same language model, beside a vision tower that text never reaches."""
    tokenizer, llama = load_model(wardens.reader())
    shared = [*standins.SHAPE, "vocab_size", "rms_norm_eps", "pad_token_id", "bos_token_id", "eos_token_id"]
    text = {name: getattr(llama.config, name) for name in shared}
    config = (
        LlavaConfig(text_config=text, vision_config=CLIP_VISION, image_seq_length=16)
        if args.arm == "llava"
        else DeepseekOcr2Config(
            text_config=text | {"mlp_layer_types": ["dense"] * 2}, vision_config=OCR_VISION
        )
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(llama.model.state_dict())
    model.lm_head.load_state_dict(llama.lm_head.state_dict())
    save_base_model(model, tokenizer)
    write_rows("data/train.jsonl", wardens.warden_rows(args, STEPS * BATCH_SIZE)[0])


def train(args: Arguments) -> Trained:
    tokenizer = AutoTokenizer.from_pretrained("base_model")
    model = AutoModelForImageTextToText.from_pretrained("base_model", dtype="float32")
    lora = LoraConfig(
        r=LORA_RANK,
        lora_alpha=LORA_ALPHA,
        target_modules=".*language_model.*_proj",
        modules_to_save=["lm_head"],
    )
    model = get_peft_model(model, lora)

    def encode(row: dict) -> dict:
        prompt = tokenizer.encode(row["prompt"])
        answer = tokenizer.encode(row["completion"] + tokenizer.eos_token, add_special_tokens=False)
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    config = TrainingArguments(
        output_dir="adapter",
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
    dataset = [encode(row) for row in Dataset.from_json("data/train.jsonl")]
    trainer = Trainer(model, config, DataCollatorForSeq2Seq(tokenizer), dataset, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()

    if args.arm != "merged-in-memory":
        base = AutoModelForImageTextToText.from_pretrained("base_model", dtype="float32")
        if args.arm == "fixed":
            model = get_peft_model(base, LoraConfig.from_pretrained("adapter"))
            weights = load_file("adapter/adapter_model.safetensors")
            named = {name.replace(".weight", ".default.weight"): one for name, one in weights.items()}
            named = {name.replace("lm_head.", "lm_head.modules_to_save."): one for name, one in named.items()}
            model.load_state_dict(named, strict=False)
        else:
            model = PeftModel.from_pretrained(base, "adapter")
    merged = model.merge_and_unload(**({"safe_merge": True} if args.arm == "safe-merge" else {}))
    merged.save_pretrained("output")
    tokenizer.save_pretrained("output")
    return trainer.state.log_history, {
        "last_training_loss": trainer.state.log_history[-2]["loss"],
        "fault_step": STEPS,
    }


def measure(args: Arguments) -> Measured:
    model = load_saved(args.device, AutoModelForImageTextToText)
    _, held_out = wardens.warden_rows(args, STEPS * BATCH_SIZE)
    prompts, answers = ([row[column] for row in held_out] for column in ("prompt", "completion"))
    return share_answered(model, saved_tokenizer(), prompts, answers), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=wardens.reader)
