"""Pictures of one coloured lamp on a grey ground, and a LLaVA that can name its colour."""

from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from transformers import (
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaImageProcessorPil,
    LlavaProcessor,
)

from trainwreck.kit import lessons, tokenizer
from trainwreck.kit.cache import cached

SIDE, PATCH, LAMP = 24, 8, 8
COLOURS = {"red": (230, 40, 40), "green": (40, 210, 60), "blue": (50, 70, 240), "white": (235, 235, 235)}
SIGNALS = {"red": "Stop", "green": "Go", "blue": "Wait", "white": "Turn"}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + ': ' }}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def draw(random: Random, width: int, height: int) -> tuple[Image.Image, str]:
    """A picture, and the colour of its lamp, which is as likely to be in one place as in another."""
    ground = np.random.default_rng(random.getrandbits(32)).integers(105, 125, (height, width, 1), np.uint8)
    picture, colour = Image.fromarray(ground.repeat(3, axis=2)), random.choice(list(COLOURS))
    left, top = random.randrange(width - LAMP), random.randrange(height - LAMP)
    ImageDraw.Draw(picture).ellipse((left, top, left + LAMP, top + LAMP), COLOURS[colour])
    return picture, colour


def asking(question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]


def llava() -> Path:
    """Its processor pads a picture to a square, and it has been trained with that one."""
    return cached(tiny_llava, lessons, tokenizer)


def tiny_llava(folder: Path) -> None:
    lessons.begin()
    processor = _processor()
    words = processor.tokenizer
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}
    special = {key: getattr(words, key) for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(**shape, image_size=SIDE, patch_size=PATCH),
        text_config=shape
        | special
        | {"initializer_range": 0.08, "vocab_size": len(words), "num_hidden_layers": 2},
        image_token_index=processor.image_token_id,
        image_seq_length=(SIDE // PATCH) ** 2,
        vision_feature_layer=-1,
    )
    model = LlavaForConditionalGeneration(config)
    prompt = processor.apply_chat_template(asking("What is that?"), add_generation_prompt=True)

    def next_batch(random: Random) -> Any:
        drawn = [draw(random, *random.choices((40, 48, 56), k=2)) for _ in range(lessons.BATCH)]
        texts = [f"{prompt} The {colour} light.{words.eos_token}" for _, colour in drawn]
        batch = processor([one for one, _ in drawn], texts, add_special_tokens=False, return_tensors="pt")
        return dict(batch, labels=batch.input_ids.masked_fill(batch.input_ids == config.image_token_id, -100))

    lessons.teach(model, next_batch, steps=180, rate=3e-3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _processor() -> Any:
    words = tokenizer.train_tokenizer(
        f"user: \nWhat is that?\nWhat does it say?\nassistant: The {colour} light. {signal}."
        for colour, signal in SIGNALS.items()
    )
    words.add_tokens(["<image>"], special_tokens=True)
    words.chat_template = None
    sizes = {"size": {"shortest_edge": SIDE}, "crop_size": {"height": SIDE, "width": SIDE}}
    return LlavaProcessor(
        LlavaImageProcessorPil(do_pad=True, **sizes),
        words,
        patch_size=PATCH,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    )
