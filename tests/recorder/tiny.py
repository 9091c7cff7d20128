"""Tiny models, data and training runs on the real libraries. Each run returns its final weights."""

import functools
import random
import tempfile

import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, set_seed

from watching import weights_of

WORDS = "amber bridge candle dune ember fjord grove harbour island juniper kiln lantern meadow".split()  # noqa: SIM905
SHAPES = {
    "llama": {"intermediate_size": 64, "attention_dropout": 0.1},
    "qwen2": {"intermediate_size": 64, "num_key_value_heads": 2},
    "gpt2": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "phi": {"intermediate_size": 64},
    "mixtral": {"intermediate_size": 64},
}


def texts(count, seed=0, shortest=6, longest=20):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(shortest, longest))) + "." for _ in range(count)]


@functools.cache
def _vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    settings = {"special_tokens": ["<pad>", "</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(
        texts(200), trainers.BpeTrainer(vocab_size=384, show_progress=False, **settings)
    )
    return tokenizer.to_str()


def tokenizer():
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        pad_token="<pad>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )


def causal(kind="llama", seed=0, **settings):
    set_seed(seed)
    sizes = {"vocab_size": 384, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **sizes | special | SHAPES[kind] | settings)
    )


class Bigram(torch.nn.Module):
    """A language model that is not transformers', and that compiles in a moment."""

    def __init__(self, middle=None):
        set_seed(0)
        super().__init__()
        self.embed = torch.nn.Embedding(384, 16)
        self.middle = middle or torch.nn.Dropout(0.1)
        self.head = torch.nn.Linear(16, 384)

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.head(self.middle(self.embed(input_ids)))
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss, "logits": logits}


def tokenized(rows):
    ids = tokenizer()([row + "</s>" for row in rows])["input_ids"]
    return Dataset.from_dict({"input_ids": ids, "labels": ids})


def arguments(kind=transformers.TrainingArguments, **settings):
    defaults = {
        "output_dir": tempfile.mkdtemp(),
        "max_steps": 9,
        "per_device_train_batch_size": 4,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }
    return kind(**defaults | settings)


def trainer(model=None, rows=None, kind=transformers.Trainer, **settings):
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    dataset = tokenized(texts(64)) if rows is None else rows
    return kind(model or causal(), arguments(**settings), collator, dataset)


def sft(model=None, rows=None, extra=None, **settings):
    from trl import SFTConfig, SFTTrainer

    dataset = Dataset.from_dict({"text": texts(64)}) if rows is None else rows
    config = arguments(SFTConfig, **settings)
    return SFTTrainer(
        model or causal(), config, train_dataset=dataset, processing_class=tokenizer(), **extra or {}
    )


def trained(made, **options):
    made.train(**options)
    return weights_of(made.model)


def loader(rows=None, **settings):
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    dataset = tokenized(texts(40) if rows is None else rows)
    return DataLoader(dataset, batch_size=4, collate_fn=collator, **{"shuffle": True} | settings)


def loop(model=None, batches=None, rate=3e-3, before_update=lambda step: None, forward=None):
    model = model or causal()
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    model.train()
    for step, batch in enumerate(loader() if batches is None else batches, 1):
        (model if forward is None else forward)(**batch)["loss"].backward()
        before_update(step)
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)
