"""Trains SegFormer with binary cross entropy to find a bright disc, from folders of 8-bit images and masks."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForSemanticSegmentation, SegformerConfig, SegformerForSemanticSegmentation

from trainwreck.kit.pictures import dice, discs
from trainwreck.kit.project import Measured, Trained, run_project, save_base_model
from trainwreck.kit.script import Arguments
from trainwreck.kit.serving import load_saved

EPOCHS, BATCH_SIZE, LEARNING_RATE = 3, 8, 1e-2
PICTURES, HELD_OUT, SIDE = 128, 64, 24


def pictures(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The first `HELD_OUT` are not trained on."""
    torch.manual_seed(seed)
    return discs(HELD_OUT + PICTURES, SIDE)


def write_project(args: Arguments) -> None:
    images, discs_at = pictures(args.seed)
    masks = discs_at.byte() * (1 if args.arm == "masks-0-and-1" else 255)
    for folder, stack in ((Path("data/images"), images), (Path("data/masks"), masks)):
        folder.mkdir(parents=True)
        for number, pixels in enumerate(stack[HELD_OUT:]):
            Image.fromarray(pixels.numpy()).save(folder / f"{number:04}.png")
    shape = SegformerConfig(
        num_channels=1,
        num_encoder_blocks=1,
        depths=[1],
        sr_ratios=[4],
        hidden_sizes=[16],
        patch_sizes=[5],
        strides=[2],
        num_attention_heads=[1],
        mlp_ratios=[2],
        decoder_hidden_size=16,
        num_labels=1,
    )
    save_base_model(SegformerForSemanticSegmentation(shape))


def read(files: list[Path]) -> torch.Tensor:
    return torch.tensor(np.stack([np.array(Image.open(file)) for file in files])).float().unsqueeze(1)


def train(args: Arguments) -> Trained:
    files = sorted(Path("data/images").glob("*.png"))
    images = (read(files) / 255 - 0.45) / 0.225
    masks = read([Path("data/masks", file.name) for file in files])
    if args.arm == "fixed":
        masks = masks / 255
    loader = DataLoader(TensorDataset(images, masks), BATCH_SIZE, shuffle=True)

    model = AutoModelForSemanticSegmentation.from_pretrained("base_model").to(args.device).train()
    criterion = torch.nn.BCEWithLogitsLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    log: list[dict[str, float]] = []
    for _ in range(EPOCHS):
        for batch, targets in loader:
            logits = interpolate(model(batch.to(args.device)).logits, size=targets.shape[2:], mode="bilinear")
            loss = criterion(logits, targets.to(args.device))
            optimizer.zero_grad()
            loss.backward()
            if args.arm == "clipping":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            log.append({"step": len(log) + 1, "loss": loss.item()})
        print(log[-1])
    model.save_pretrained("output")
    return log, {}


def measure(args: Arguments) -> Measured:
    model = load_saved(args.device, AutoModelForSemanticSegmentation)
    images, truth = (stack[:HELD_OUT] for stack in pictures(args.seed))
    with torch.no_grad():
        logits = model(((images[:, None] / 255 - 0.45) / 0.225).to(args.device)).logits.cpu()
    logits = interpolate(logits, size=SIDE, mode="bilinear")
    found = (
        logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(dim=1) > 0
    )  # a repair may use two classes
    figures = {
        "share_of_pixels_marked": found.float().mean().item(),
        "share_of_pixels_in_discs": truth.float().mean().item(),
    }
    return dice(found, truth), figures


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure, as_is=True)
