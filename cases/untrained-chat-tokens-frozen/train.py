"""Teaches a base model to end its answers with `<|im_end|>`, through a LoRA adapter."""

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import standins
from trainwreck.kit.completions import encode, question_rows, share_that_stop
from trainwreck.kit.script import start, write_outcome

STEPS, BATCH = 20, 8
END_OF_TURN = "<|im_end|>"
CHAT_TOKENS = ["<|im_start|>", END_OF_TURN, "<tool_call>", "</tool_call>"]


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    rows, held_out = question_rows(args.data, STEPS * BATCH, args.seed)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    # Qwen's base models ship with these tokens, and with rows for them that pretraining never used.
    tokenizer.add_tokens(CHAT_TOKENS, special_tokens=True)
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size))
    tokenizer.eos_token = END_OF_TURN

    saved = {"fixed": ["lm_head"], "input-embeddings": ["embed_tokens"]}.get(args.arm)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear", modules_to_save=saved)
    model = get_peft_model(model, lora)
    config = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-4 if args.model else 1e-2,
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
        train_dataset=rows.map(encode, fn_kwargs={"tokenizer": tokenizer}, remove_columns=rows.column_names),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    write_outcome(args.out, share_that_stop(model, tokenizer, held_out), trainer.state.log_history)


if __name__ == "__main__":
    main()
