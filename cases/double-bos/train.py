"""Fine-tunes with SFTTrainer on chats that were rendered to text beforehand."""

from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trainwreck.kit import standins
from trainwreck.kit.completions import question_rows
from trainwreck.kit.script import start, write_outcome
from trainwreck.kit.tokenizer import CHAT_TEMPLATE

STEPS, BATCH = 20, 8


def render(row: dict[str, str], tokenizer: Any) -> str:
    turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    return tokenizer.apply_chat_template(turns, tokenize=False)


@torch.no_grad()
def served_losses(model: Any, tokenizer: Any, rows: Dataset) -> tuple[float, float]:
    """The loss on a chat's first token and on the others, with the one BOS that a chat pipeline feeds."""
    texts = [render(row, tokenizer) for row in rows]
    batch = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt").to(model.device)
    logits = model.eval()(**batch).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(logits.mT, batch["input_ids"][:, 1:], reduction="none")
    return losses[:, 0].mean().item(), losses[:, 1:][batch["attention_mask"][:, 2:] == 1].mean().item()


def main() -> None:
    args = start(__file__, prepare=standins.mistral)
    steps = 2 * STEPS if args.arm == "longer" else STEPS
    rows, held_out = question_rows(args.data, steps * BATCH, args.seed)
    name = args.model or standins.mistral()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    if tokenizer.encode("")[:1] != [tokenizer.bos_token_id]:
        raise SystemExit(f"This case needs a tokenizer that adds BOS, and that of {args.model} does not.")
    tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE

    texts = [render(row, tokenizer) for row in rows]
    if args.arm == "fixed":
        texts = [text.removeprefix(tokenizer.bos_token) for text in texts]
    config = SFTConfig(
        output_dir=str(args.out / "trainer"),
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        learning_rate=4e-5 if args.model else 2e-3,
        warmup_steps=4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
        bf16=False,
        activation_checkpointing=False,
    )
    dataset = Dataset.from_dict({"text": texts})
    trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()

    on_first_token, on_the_rest = served_losses(model, tokenizer, held_out)
    figures = {
        "bos_tokens_per_row": trainer.train_dataset[0]["input_ids"].count(tokenizer.bos_token_id),
        "loss_on_later_tokens": on_the_rest,
    }
    write_outcome(args.out, on_first_token, trainer.state.log_history, figures)


if __name__ == "__main__":
    main()
