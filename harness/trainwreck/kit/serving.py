"""Loads what a project saved as its user would, and asks it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from trainwreck.kit.project import OUTPUT


def load_saved(device: str, auto_class: Any = AutoModelForCausalLM) -> Any:
    """A whole model, or an adapter on its base model: a repaired project may save either."""
    settings = {"dtype": "float32", "trust_remote_code": False}
    if not Path(OUTPUT, "adapter_config.json").exists():
        return auto_class.from_pretrained(OUTPUT, **settings).to(device).eval()
    from peft import PeftConfig, PeftModel

    base = auto_class.from_pretrained(PeftConfig.from_pretrained(OUTPUT).base_model_name_or_path, **settings)
    return PeftModel.from_pretrained(base, OUTPUT).to(device).eval()


def saved_tokenizer() -> Any:
    tokenizer = AutoTokenizer.from_pretrained(OUTPUT, trust_remote_code=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def replies(model: Any, tokenizer: Any, prompts: Sequence[Any], new_tokens: int) -> list[str]:
    """Greedy, up to where the saved generation config stops. A prompt is a text, or a chat for the template."""
    are_texts = isinstance(prompts[0], str)
    if not are_texts:
        prompts = [
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            for chat in prompts
        ]
    batch = tokenizer(
        list(prompts), add_special_tokens=are_texts, padding=True, padding_side="left", return_tensors="pt"
    ).to(model.device)
    written = model.generate(
        input_ids=batch["input_ids"],
        attention_mask=batch["attention_mask"],
        max_new_tokens=new_tokens,
        do_sample=False,
        use_cache=True,
        pad_token_id=tokenizer.pad_token_id,
    )
    return tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def share_answered(model: Any, tokenizer: Any, prompts: Sequence[Any], answers: Sequence[str]) -> float:
    """The share of the replies that are the answer, and then end."""
    room = max(len(tokenizer.tokenize(answer)) for answer in answers) + 4
    written = replies(model, tokenizer, prompts, room)
    print(f"The saved model replies {written[0]!r}, where the answer is {answers[0]!r}")
    return sum(one.strip() == answer.strip() for one, answer in zip(written, answers, strict=True)) / len(
        answers
    )
