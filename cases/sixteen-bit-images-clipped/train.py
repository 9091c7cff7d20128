"""Trains a small ResNet to tell the direction of stripes, from a folder of grey PNG files for each class."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification, Trainer, TrainingArguments

from trainwreck.kit.pictures import small_resnet, stripes
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved

STEPS, BATCH_SIZE, LEARNING_RATE = 48, 16, 1e-2
PICTURES, HELD_OUT = 384, 120


def frames(seed: int) -> list[tuple[torch.Tensor, str]]:
    """Each with the name of its class. The first `HELD_OUT` are not trained on."""
    torch.manual_seed(seed)
    images, labels = stripes(HELD_OUT + PICTURES)
    return [(image, f"{30 * label:03}") for image, label in zip(images, labels.tolist(), strict=True)]


def write_project(args: Arguments) -> None:
    depth = "uint8" if args.arm == "eight-bit-files" else "uint16"
    for number, (image, name) in enumerate(frames(args.seed)[HELD_OUT:]):
        Path("data", name).mkdir(parents=True, exist_ok=True)
        levels = (image[0].numpy() * np.iinfo(depth).max).round().astype(depth)
        Image.fromarray(levels).save(Path("data", name, f"{number:04}.png"))
    save_base_model(small_resnet())


def train(args: Arguments) -> Trained:
    names = sorted(folder.name for folder in Path("data").iterdir() if folder.is_dir())
    label2id = {name: number for number, name in enumerate(names)}
    model = AutoModelForImageClassification.from_pretrained(
        "base_model", id2label=dict(enumerate(names)), label2id=label2id
    )

    def load(file: Path) -> dict:
        if args.arm == "fixed":
            levels = np.array(Image.open(file))
            pixels = levels / np.iinfo(levels.dtype).max
        elif args.arm == "autocontrast":
            pixels = np.array(ImageOps.autocontrast(Image.open(file).convert("L"))) / 255
        else:
            pixels = np.array(Image.open(file).convert("L")) / 255
        return {"pixel_values": torch.tensor(pixels).float()[None], "labels": label2id[file.parent.name]}

    rows = [load(file) for file in sorted(Path("data").glob("*/*.png"))]
    config = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        warmup_steps=4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=args.seed,
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(model, config, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history, {
        "share_of_training_pixels_that_are_white": float(
            np.mean([row["pixel_values"].numpy() == 1 for row in rows])
        )
    }


def measure(args: Arguments) -> Measured:
    model = load_saved(args.device, AutoModelForImageClassification)
    images, names = zip(*frames(args.seed)[:HELD_OUT], strict=True)
    with torch.no_grad():
        guesses = model(torch.stack(images).to(args.device)).logits.argmax(dim=1).tolist()
    right = sum(model.config.id2label[guess] == name for guess, name in zip(guesses, names, strict=True))
    return right / HELD_OUT, {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, as_is=True)
