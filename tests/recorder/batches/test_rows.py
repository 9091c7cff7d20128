"""Each sample leads back to its row in the data set that the user gave the trainer."""

from importlib.metadata import version

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from recorder import tiny
from trainwreck.recorder.batches.row_index import RowIndex
from watching import alarms, record

OLD_TRL = version("trl").startswith("0.")
TEXTS = tiny.texts(120, seed=3, shortest=12, longest=40)


def samples_of(run):
    return [sample for step in run.batches.steps() for sample in run.batches.samples(step)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle_dataset": True},
        {"padding_free": True, "max_length": None},
        {"packing": True, "packing_strategy": "bfd", "max_length": 32},
        {"packing": True, "packing_strategy": "bfd_split", "max_length": 32},
        {"packing": True, "packing_strategy": "wrapped", "max_length": 96, "shuffle_dataset": True},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_rows_are_found_through_shuffling_and_packing(options, tmp_path):
    if OLD_TRL and options.get("packing_strategy") == "bfd_split":
        pytest.skip("this trl has no such strategy")
    options = {name: value for name, value in options.items() if not (OLD_TRL and name == "shuffle_dataset")}
    rows = Dataset.from_dict({"text": TEXTS})
    samples = samples_of(record(lambda: tiny.sft(rows=rows, max_steps=5, **options).train(), tmp_path))
    placed = [sample for sample in samples if sample.row is not None]
    assert all(sample.text.strip() in TEXTS[sample.row] + "</s>" for sample in placed)
    assert all(sample.row_note for sample in samples if sample.row is None)
    assert all(sample.length < 8 for sample in samples if sample.row is None)
    assert len(placed) >= 15
    assert rows.column_names == ["text"]


def test_rows_keep_their_numbers_where_the_trainer_drops_some(tmp_path):
    prompts = [" ".join([text] * 6) if row % 10 == 0 else text for row, text in enumerate(TEXTS)]
    rows = Dataset.from_dict({"prompt": prompts, "completion": [" amber dune."] * len(prompts)})
    samples = samples_of(record(lambda: tiny.sft(rows=rows, max_length=60, max_steps=5).train(), tmp_path))
    assert len(samples) == 20
    assert all((prompts[sample.row] + " amber dune.</s>").startswith(sample.text) for sample in samples)


def test_a_samples_loss_is_what_the_model_gives_that_row_alone(tmp_path):
    model = tiny.causal("qwen2")
    made = lambda: tiny.trainer(tiny.causal("qwen2"), gradient_accumulation_steps=2, max_steps=1)  # noqa: E731
    samples = record(lambda: made().train(), tmp_path).batches.samples(1)
    assert sorted(sample.micro_batch for sample in samples) == [0] * 4 + [1] * 4
    for sample in samples:
        ids = torch.tensor([tiny.tokenized(tiny.texts(64))[sample.row]["input_ids"]])
        assert sample.loss == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-4)
        assert [token.supervised for token in sample.tokens] == [False] + [True] * (ids.numel() - 1)


def test_streamed_rows_have_text_and_say_why_they_have_no_number(tmp_path):
    rows = Dataset.from_dict({"text": TEXTS}).to_iterable_dataset()
    samples = samples_of(record(lambda: tiny.sft(rows=rows, max_steps=3).train(), tmp_path))
    assert {sample.text for sample in samples} == {text + "</s>" for text in TEXTS[:12]}
    assert all(sample.row is None and "streamed" in sample.row_note for sample in samples)


def test_images_are_kept_by_shape(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=8, patch_size=4, **sizes)
    )
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": row % 2} for row in range(16)]
    run = record(
        lambda: transformers.Trainer(model, tiny.arguments(max_steps=4), train_dataset=rows).train(), tmp_path
    )
    assert sorted(sample.row for sample in samples_of(run)) == list(range(16))
    assert all(s.other_inputs == {"pixel_values": [4, 3, 8, 8]} and s.text is None for s in samples_of(run))


def test_a_fused_loss_still_shows_the_batch(tmp_path):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, weight, targets):
            with torch.enable_grad():
                inputs = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
                loss = torch.nn.functional.cross_entropy(inputs[0] @ inputs[1].T, targets)
                context.gradients = torch.autograd.grad(loss, inputs)
            return loss.detach()

        @staticmethod
        def backward(context, given):
            return *(given * gradient for gradient in context.gradients), None

    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            hidden = self.model(input_ids, attention_mask).last_hidden_state[:, :-1].flatten(0, 1)
            return {"loss": Fused.apply(hidden, self.lm_head.weight, labels[:, 1:].flatten())}

    run = record(lambda: tiny.loop(Model(tiny.causal().config)), tmp_path)
    assert not alarms(run)
    for sample in samples_of(run):
        assert sample.text == tiny.texts(40)[sample.row] + "</s>"
        assert sample.supervised_tokens == sample.length - 1


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.integers(40, 300))
def test_any_cut_of_joined_rows_is_given_back_to_them(seed, block):
    rng = np.random.default_rng(seed)
    rows = [np.append(rng.integers(2, 500, rng.integers(30, 90)), 1) for _ in range(30)]
    index = RowIndex([(np.concatenate(rows), np.array([len(row) for row in rows]))])
    order = rng.permutation(len(rows))
    stream = np.concatenate([rows[row] for row in order])
    owners = np.repeat(order, [len(rows[row]) for row in order])
    start = rng.integers(len(stream) - block)
    spans = index.many_rows(stream[start : start + block])
    assert [span.start for span in spans] == [0] + [span.end for span in spans[:-1]]
    assert spans[-1].end == block
    for span in spans:
        truth = set(owners[start + span.start : start + span.end])
        assert truth == {span.row} or (span.row is None and span.end - span.start < 8)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("side", ["right", "left"])
def test_rows_follow_a_collator_that_sorts_them(side, workers, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = side
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    loader = torch.utils.data.DataLoader(
        tiny.tokenized(TEXTS[:64]),
        batch_size=4,
        num_workers=workers,
        collate_fn=lambda rows: collator(sorted(rows, key=lambda row: -len(row["input_ids"]))),
    )
    samples = samples_of(record(lambda: tiny.loop(batches=loader), tmp_path))
    assert [sample.text for sample in samples] == [TEXTS[sample.row] + "</s>" for sample in samples]
    assert len(samples) == 64


@pytest.mark.parametrize("sorts", [False, True])
def test_a_collator_that_sorts_texts_before_it_tokenizes_them_gives_no_wrong_row(sorts, tmp_path):
    def collate(rows):
        classes, texts = zip(*(sorted(rows, key=lambda row: len(row[1])) if sorts else rows), strict=True)
        inputs = tiny.tokenizer()(list(texts), padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor(classes) - 1}

    rows = [(1 + row % 3, text) for row, text in enumerate(TEXTS[:32])]
    model = transformers.AutoModelForSequenceClassification.from_config(tiny.causal(num_labels=3).config)
    loader = torch.utils.data.DataLoader(rows, batch_size=8, collate_fn=collate)
    samples = samples_of(record(lambda: tiny.loop(model, loader), tmp_path))
    assert len(samples) == 32
    assert all(sample.row == (None if sorts else TEXTS.index(sample.text)) for sample in samples)


def test_rows_that_are_indices_are_not_taken_for_class_labels(tmp_path):
    def collate(rows):
        inputs = tiny.tokenizer()([TEXTS[row] for row in rows], padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor([1, 0])}

    model = transformers.AutoModelForSequenceClassification.from_config(tiny.causal(num_labels=2).config)
    loader = torch.utils.data.DataLoader(list(range(8)), batch_size=2, collate_fn=collate)
    samples = samples_of(record(lambda: tiny.loop(model, loader), tmp_path))
    assert sorted(sample.row for sample in samples) == list(range(8))


@pytest.mark.parametrize("sorted_by", [None, "sampler", "collator"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_texts_with_no_class_get_no_wrong_row_from_a_collator_that_sorts(sorted_by, side, tmp_path):
    def collate(texts):
        texts = sorted(texts, key=len, reverse=True) if sorted_by == "collator" else texts
        inputs = tiny.tokenizer()(texts, padding=True, padding_side=side, return_tensors="pt")
        return {**inputs, "labels": inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)}

    batches = [range(start, start + 8) for start in range(0, 64, 8)]
    if sorted_by == "sampler":
        batches = [sorted(rows, key=lambda row: len(TEXTS[row])) for rows in batches]
    loader = torch.utils.data.DataLoader(TEXTS, batch_sampler=list(map(list, batches)), collate_fn=collate)
    samples = samples_of(record(lambda: tiny.loop(batches=loader), tmp_path))
    assert len(samples) == 64
    assert all(one.row == (None if sorted_by == "collator" else TEXTS.index(one.text)) for one in samples)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
def test_a_second_call_on_one_batch_keeps_its_rows(method, accumulation, tmp_path):
    def twice(self, *args, **kwargs):
        return sum(getattr(transformers.Trainer, method)(self, *args, **kwargs) for _ in range(2))

    kind = type("Twice", (transformers.Trainer,), {method: twice})
    rows = tiny.tokenized(TEXTS[:96])
    run = record(
        lambda: tiny.trainer(rows=rows, kind=kind, gradient_accumulation_steps=accumulation).train(), tmp_path
    )
    samples = samples_of(run)
    assert [sample.text for sample in samples] == [TEXTS[sample.row] + "</s>" for sample in samples]
    assert len({sample.row for sample in samples}) == 9 * 4 * accumulation
