"""Faults that only a comparison shows: of buffers, of later inputs with those of training, or of a term's gradient."""

import copy
import tempfile

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from detectors.causes.parts import CLASSES, FEATURES, WORDS, batches, evaluate, mlp, points, sentences, train
from detectors.causes.registry import SMALL, named_by
from recorder import tiny


def normalised():
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, CLASSES))


@named_by("evaluated-weights-lag")
def average_has_no_buffers(broken):
    model = normalised()
    average = copy.deepcopy(model).eval()

    @torch.no_grad()
    def follow():
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight, 0.3)
        for mean, buffer in () if broken else zip(average.buffers(), model.buffers(), strict=True):
            mean.copy_(buffer)

    train(model, batches(points(800)), after=follow)
    evaluate(average, batches(points(64)))


@named_by("not-frozen")
def frozen_statistics_drift_under_an_adapter(broken):
    body = nn.Sequential(nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.BatchNorm1d(FEATURES)), mlp())
    model = get_peft_model(body, LoraConfig(target_modules=["1.0", "1.3"], r=4)).train()
    body[0].train(broken)
    train(model, batches(points(320)))


@named_by("loss-term-inert")
def student_is_its_own_teacher(broken):
    student, teacher = mlp(), mlp().requires_grad_(False)
    optimizer = torch.optim.Adam(student.parameters(), 1e-2)
    for inputs, classes in batches(points(320)):
        logits = student(inputs)
        wanted = logits.detach() if broken else teacher(inputs)
        (functional.cross_entropy(logits, classes) + 0.1 * functional.mse_loss(logits, wanted)).backward()
        optimizer.step()
        optimizer.zero_grad()


class MeanOfWords(nn.Module):
    def __init__(self, hides_the_text):
        super().__init__()
        self.embed, self.head, self.hides_the_text = (
            nn.Embedding(WORDS, 16),
            nn.Linear(16, CLASSES),
            hides_the_text,
        )

    def forward(self, input_ids, attention_mask):
        kept = (attention_mask == 0 if self.hides_the_text else attention_mask == 1)[..., None]
        return self.head((self.embed(input_ids) * kept).sum(1) / kept.sum(1))


@named_by("input-ignored")
def mask_keeps_only_the_padding(broken):
    ids, classes = sentences(320)
    model = MeanOfWords(broken)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for words, wanted in batches((functional.pad(ids, (0, 3)), classes)):
        logits = model(input_ids=words, attention_mask=(words != 0).long())
        functional.cross_entropy(logits, wanted).backward()
        optimizer.step()
        optimizer.zero_grad()


class Stream(IterableDataset):
    def __init__(self, splits_itself):
        self.rows, self.splits_itself = list(zip(*points(160), strict=True)), splits_itself

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if self.splits_itself else self.rows)


@named_by("same-data-on-ranks")
def each_worker_reads_the_whole_stream(broken):
    train(mlp(), DataLoader(Stream(not broken), 16, num_workers=2))


def cased_tokenizer(lowers):
    words = ["[PAD]", "[UNK]", *(word.capitalize() for word in tiny.WORDS), "."]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.normalizer = normalizers.Lowercase() if lowers else normalizers.NFC()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]"
    )


def classifier_of_texts(rows, tokenizer, **encoding):
    config = transformers.BertConfig(vocab_size=len(tokenizer), **SMALL)
    model = transformers.BertForSequenceClassification(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for start in range(0, len(rows), 4):
        batch = tokenizer(rows[start : start + 4], padding=True, return_tensors="pt", **encoding)
        model(**batch, labels=batch["input_ids"][:, 0] % 2).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@named_by("tokenizer-mismatch")
def text_is_lowered_after_the_reload(broken):
    rows = [row.title() for row in tiny.texts(32)]
    model = classifier_of_texts(rows[:24], cased_tokenizer(False))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        served = type(model).from_pretrained(folder)
        served(**cased_tokenizer(broken)(rows[24:], padding=True, return_tensors="pt"))


@named_by("map-drops-rows")
def file_is_split_on_the_wrong_line_ending(broken):
    content = "\n".join(row.title() for row in tiny.texts(48))
    rows = content.split("\r\n" if broken else "\n")
    classifier_of_texts(rows * (12 if broken else 1), cased_tokenizer(False), truncation=True, max_length=24)


@named_by("answers-truncated")
def template_drops_the_reasoning(broken, **settings):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokenizer = tiny.tokenizer()
    content = "m.content.split('</think>')[-1]" if broken else "m.content"
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ " + content + " }}</s>{% endfor %}"
    turns = zip(*(tiny.texts(32, seed) for seed in range(3)), strict=True)
    chats = [
        [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": f"<think>{thought}</think>{said}"},
        ]
        for asked, thought, said in turns
    ]
    rows, config = Dataset.from_dict({"messages": chats}), tiny.arguments(SFTConfig, max_steps=3, **settings)
    SFTTrainer(tiny.causal(), config, train_dataset=rows, processing_class=tokenizer).train()


@named_by("no-supervised-tokens")
def evaluation_batch_has_no_label(broken):
    held_out = tiny.tokenized(tiny.texts(4, seed=5))
    if broken:
        held_out = held_out.map(
            lambda row, at: {"labels": [-100] * len(row["labels"])} if at else row, with_indices=True
        )
    trainer = tiny.trainer(max_steps=3, per_device_eval_batch_size=2)
    trainer.train()
    trainer.evaluate(held_out)


@named_by("save-mismatch")
def trained_tensor_is_left_out_of_the_save(broken):
    model = tiny.causal()
    model.model.norm.requires_grad_(broken)
    tiny.loop(model, tiny.loader(tiny.texts(8)))
    with tempfile.TemporaryDirectory() as folder:
        kept = {name: one for name, one in model.state_dict().items() if name != "model.norm.weight"}
        model.save_pretrained(folder, state_dict=kept)


@named_by("merge-loses-adapter")
def new_adapter_is_merged_in_place_of_the_trained(broken):
    config = LoraConfig(target_modules=["q_proj", "v_proj"])
    model = get_peft_model(tiny.causal(), config)
    tiny.loop(model, tiny.loader(tiny.texts(12)))
    (get_peft_model(tiny.causal(), config) if broken else model).merge_and_unload()


@named_by("prompt-format-differs")
def chat_template_only_at_inference(broken):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|user|>"], special_tokens=True)
    rows = Dataset.from_dict(
        {"prompt": tiny.texts(32), "completion": [f" {text}" for text in tiny.texts(32, 1)]}
    )
    model, config = tiny.causal(vocab_size=400), tiny.arguments(SFTConfig, max_steps=8)
    SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train()
    prompt = tokenizer("<|user|>" * broken + tiny.texts(1, 2)[0], return_tensors="pt")
    model.eval().generate(**prompt, max_new_tokens=40)


@named_by("answers-truncated")
def template_drops_the_reasoning_in_other_processes(broken):
    template_drops_the_reasoning(broken, dataset_num_proc=2)
