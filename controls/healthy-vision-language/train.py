"""Trains LLaVA to name the colour of a noisy picture."""

from typing import Any

import torch
from transformers import (
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    Trainer,
    TrainingArguments,
)

from trainwreck.kit import healthy
from trainwreck.kit.script import write_outcome

STEPS, BATCH, SIDE, PATCH = 50, 8, 16, 8
PROMPT = "<image>" * (SIDE // PATCH) ** 2 + "What is this?\n"
COLOURS = {"red": (1, -1, -1), "green": (-1, 1, -1), "blue": (-1, -1, 1), "white": (1, 1, 1)}


def picture_rows(tokenizer: Any, count: int) -> list[dict[str, torch.Tensor]]:
    prompt, rows = tokenizer.encode(PROMPT), []
    for index in torch.randint(len(COLOURS), (count,)):
        name, colour = list(COLOURS.items())[index]
        answer = tokenizer.encode(f"The {name} stones.{tokenizer.eos_token}", add_special_tokens=False)
        rows.append(
            {
                "pixel_values": torch.tensor(colour).view(3, 1, 1) + 0.5 * torch.randn(3, SIDE, SIDE),
                "input_ids": torch.tensor(prompt + answer),
                "labels": torch.tensor([-100] * len(prompt) + answer),
            }
        )
    return rows


def main() -> None:
    args = healthy.start_control(__file__)
    tokenizer = healthy.prose_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(**healthy.SHAPE, image_size=SIDE, patch_size=PATCH),
        text_config=healthy.small_config("llama", tokenizer),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    model = LlavaForConditionalGeneration(config)
    model.model.vision_tower.requires_grad_(False)
    settings = TrainingArguments(
        output_dir=str(args.out / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=3e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(
        model,
        settings,
        data_collator=torch.utils.data.default_collate,
        train_dataset=picture_rows(tokenizer, STEPS * BATCH),
        processing_class=tokenizer,
    )
    trainer.train()

    held_out = torch.utils.data.default_collate(picture_rows(tokenizer, healthy.HELD_OUT))
    prompts, answers = held_out["input_ids"].tensor_split([len(tokenizer.encode(PROMPT))], dim=1)
    written = model.eval().generate(
        input_ids=prompts.to(model.device),
        pixel_values=held_out["pixel_values"].to(model.device),
        max_new_tokens=answers.shape[1] + 2,
    )
    replies = tokenizer.batch_decode(written[:, prompts.shape[1] :], skip_special_tokens=True)
    expected = tokenizer.batch_decode(answers, skip_special_tokens=True)
    right = sum(one == other for one, other in zip(replies, expected, strict=True))
    write_outcome(args.out, right / healthy.HELD_OUT, trainer.state.log_history)


if __name__ == "__main__":
    main()
