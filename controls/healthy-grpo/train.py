"""Tunes Mistral with GRPO, to reply with a sentence about a grey or red animal."""

from statistics import mean
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from trainwreck.kit import healthy, standins, text
from trainwreck.kit.script import write_outcome

STEPS, PROMPTS, GROUP, NEW_TOKENS, SAMPLES = 14, 4, 4, 12, 64
LIKED = ("grey", "red")


def is_liked(reply: str) -> float:
    return float(any(f" {colour} " in reply for colour in LIKED))


def reward(completions: list[list[text.Message]], **_: Any) -> list[float]:
    return [is_liked(completion[0]["content"]) for completion in completions]


def sampled_reward(model: Any, tokenizer: Any, prompts: list[list[text.Message]]) -> float:
    batch = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(model.device)
    written = model.eval().generate(**batch, do_sample=True, max_new_tokens=NEW_TOKENS, use_cache=True)
    return mean(
        is_liked(reply) for reply in tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :])
    )


def main() -> None:
    args = healthy.start_control(__file__, prepare=standins.mistral)
    tokenizer = AutoTokenizer.from_pretrained(standins.mistral(), padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(standins.mistral()).to(args.device)
    prompts = [chat["messages"][:1] for chat in text.small_talk(STEPS * PROMPTS + SAMPLES, args.seed + 1)]
    before = sampled_reward(model, tokenizer, prompts[:SAMPLES])
    config = GRPOConfig(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=PROMPTS * GROUP,
        learning_rate=1.3e-3,
        lr_scheduler_type="constant",
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
        bf16=False,
        activation_checkpointing=False,
    )
    trainer = GRPOTrainer(
        model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts[SAMPLES:]}),
        processing_class=tokenizer,
    )
    trainer.train()

    log = trainer.state.log_history
    equal = mean(entry["frac_reward_zero_std"] for entry in log if "reward" in entry)
    figures = {"reward_before": before, "share_of_groups_with_equal_rewards": equal}
    write_outcome(args.out, sampled_reward(model, tokenizer, prompts[:SAMPLES]), log, figures)


if __name__ == "__main__":
    main()
