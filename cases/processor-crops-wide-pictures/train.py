"""Fine-tunes LLaVA to read the colour of a signal lamp from a wide camera frame."""

import json
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

from trainwreck.kit import lamps
from trainwreck.kit.project import Measured, Trained, copy_base_model, edit_json, run_project, write_rows
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved

STEPS, BATCH_SIZE, LEARNING_RATE = 64, 8, 5e-3
WIDTH, HEIGHT, FRAMES, HELD_OUT = 56, 24, 320, 256
QUESTION = "What does it say?"


def frames(count: int, seed: str) -> list[tuple[Image.Image, str]]:
    random = Random(seed)
    drawn = (lamps.draw(random, WIDTH, HEIGHT) for _ in range(count))
    return [(picture, f"The {colour} light. {lamps.SIGNALS[colour]}.") for picture, colour in drawn]


def write_project(args: Arguments) -> None:
    copy_base_model(lamps.llava())
    file = "base_model/processor_config.json"
    settings = json.loads(Path(file).read_bytes())["image_processor"]
    edit_json(file, image_processor=settings | {"do_pad": args.arm == "padding-processor"})

    Path("data/frames").mkdir(parents=True)
    rows = []
    for number, (picture, answer) in enumerate(frames(FRAMES, f"train {args.seed}")):
        rows.append({"image": f"frames/{number:04}.png", "question": QUESTION, "answer": answer})
        picture.save(Path("data", rows[-1]["image"]))
    write_rows("data/train.jsonl", rows)


def train(args: Arguments) -> Trained:
    processor = AutoProcessor.from_pretrained("base_model")
    if args.arm == "fixed":
        processor.image_processor.do_pad = True
    if args.arm == "squeezed":
        processor = AutoProcessor.from_pretrained(
            "base_model", size=dict(processor.image_processor.crop_size)
        )
    model = AutoModelForImageTextToText.from_pretrained("base_model", dtype="float32")
    if args.arm != "vision-tower-trained":
        model.model.vision_tower.requires_grad_(False)

    def collate(rows: list[dict[str, str]]) -> Any:
        chats = [
            [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]},
                {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]},
            ]
            for row in rows
        ]
        batch = processor(
            images=[Image.open(Path("data", row["image"])).convert("RGB") for row in rows],
            text=processor.apply_chat_template(chats),
            add_special_tokens=False,
            padding=True,
            return_tensors="pt",
        )
        ignored = (batch["input_ids"] == processor.image_token_id) | (batch["attention_mask"] == 0)
        batch["labels"] = batch["input_ids"].masked_fill(ignored, -100)
        return batch

    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        warmup_steps=3,
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    rows = [json.loads(line) for line in Path("data/train.jsonl").read_text().splitlines()]
    trainer = Trainer(model, config, collate, rows, processing_class=processor)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {"last_training_loss": trainer.state.log_history[-2]["loss"]}


def measure(args: Arguments) -> Measured:
    model = load_saved(args.device, AutoModelForImageTextToText)
    processor = AutoProcessor.from_pretrained("output", trust_remote_code=False)
    pictures, answers = zip(*frames(HELD_OUT, f"held out {args.seed}"), strict=True)
    prompt = processor.apply_chat_template(lamps.asking(QUESTION), add_generation_prompt=True)
    batch = processor(list(pictures), [prompt] * HELD_OUT, add_special_tokens=False, return_tensors="pt")
    written = model.generate(**batch.to(model.device), max_new_tokens=20, do_sample=False, use_cache=True)
    replies = processor.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"The saved model replies {replies[0]!r}, where the answer is {answers[0]!r}")
    return sum(reply.strip() == answer for reply, answer in zip(replies, answers, strict=True)) / HELD_OUT, {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, prepare=lamps.llava, as_is=True)
