"""The targets of question answering and of multi-label classification, in `show`, `inspect` and `compare`."""

import json

import pytest
import torch
from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertForQuestionAnswering,
    BertForSequenceClassification,
    BertForTokenClassification,
    set_seed,
)

import trainwreck
from detectors.causes.parts import batches, evaluate, mlp, points, train
from recorder import tiny
from report.commands import run_command
from watching import record

TEXTS = tiny.texts(4)
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def recorded(out, kind, targets, side="right", **settings):
    """Returns the inputs, and the model's outputs at the first step."""
    seen = []

    def script():
        set_seed(0)
        inputs = tiny.tokenizer()(TEXTS, padding=True, padding_side=side, return_tensors="pt")
        model = kind(BertConfig(vocab_size=384, **SIZES, **settings))
        model.register_forward_hook(lambda _, __, output: seen.append((inputs, output)))
        tiny.loop(model, [{**inputs, **targets(inputs)}] * 2)

    record(script, out, probes=False)
    return seen[0]


def spans(length):
    def targets(inputs):
        starts = inputs["attention_mask"].argmax(1) + 1
        return {"start_positions": starts, "end_positions": starts + length - 1}

    return targets


def first_step(out):
    return trainwreck.load(out).sql("SELECT text, target, prediction, loss FROM samples WHERE step = 1")


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_span_is_shown_as_its_text_and_costs_both_of_its_ends(side, tmp_path):
    _, output = recorded(tmp_path, BertForQuestionAnswering, spans(3), side)
    rows, tokenizer = first_step(tmp_path), tiny.tokenizer()
    wanted = [tokenizer.decode(tokenizer(text)["input_ids"][1:4]) for text in TEXTS]
    assert [row["target"] for row in rows] == wanted
    assert all(row["prediction"] in row["text"] for row in rows)
    assert sum(row["loss"] for row in rows) / 4 == pytest.approx(output.loss.item())
    assert (
        f"Answer '{wanted[0].strip()}' (tokens 1 to 3)" in run_command("inspect", tmp_path, "--step", 1).out
    )


def classes(flags):
    return lambda _: {"labels": torch.tensor(flags, dtype=torch.float32)}


FLAGS = [[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 1, 1]]
MULTI_LABEL = {"num_labels": 3, "problem_type": "multi_label_classification"}


def test_several_classes_are_a_list(tmp_path):
    _, output = recorded(tmp_path, BertForSequenceClassification, classes(FLAGS), **MULTI_LABEL)
    rows = first_step(tmp_path)
    assert [json.loads(row["target"]) for row in rows] == [[0, 2], [], [1], [0, 1, 2]]
    predicted = [logits.gt(0).nonzero().flatten().tolist() for logits in output.logits]
    assert [json.loads(row["prediction"]) for row in rows] == predicted
    assert "Labels [0, 2], predictions" in run_command("inspect", tmp_path, "--step", 1).out


@pytest.mark.parametrize(
    ("kind", "old", "new", "settings"),
    [
        (BertForQuestionAnswering, spans(3), spans(2), {}),
        (BertForSequenceClassification, classes(FLAGS), classes([[1, 0, 0], *FLAGS[1:]]), MULTI_LABEL),
    ],
    ids=["another end", "another class"],
)
def test_compare_puts_other_targets_down_to_the_data(kind, old, new, settings, tmp_path):
    for name, targets in (("old", old), ("same", old), ("new", new)):
        recorded(tmp_path / name, kind, targets, **settings)
    assert run_command("compare", tmp_path / "old", tmp_path / "same").status == 0
    assert "in the data" in run_command("compare", tmp_path / "old", tmp_path / "new").out


@pytest.mark.parametrize(
    ("kind", "label", "target"),
    [
        (BertForMaskedLM, tiny.tokenizer()(" kiln")["input_ids"][0], " kiln kiln"),
        (BertForTokenClassification, 1, "1 1"),
    ],
)
def test_the_target_of_a_token_is_its_label_and_not_the_input(kind, label, target, tmp_path):
    def targets(inputs):
        labels = torch.full_like(inputs["input_ids"], -100)
        labels[:, 2:4] = label
        return {"labels": labels}

    recorded(tmp_path, kind, targets)
    assert [row["target"] for row in first_step(tmp_path)] == [target] * len(TEXTS)


@pytest.mark.parametrize("text", [True, False])
def test_a_classifiers_evaluation_has_each_label_and_prediction(text, tmp_path):
    set_seed(0)
    model, held_out = mlp(), points(16)

    def script():
        train(model, batches(points(64)))
        evaluate(model.eval(), batches(held_out, shuffle=False))

    record(script, tmp_path, text=text)
    found = trainwreck.load(tmp_path).sql("SELECT row, target, prediction FROM samples WHERE phase = 'eval'")
    truth = zip(range(16), held_out[1].tolist(), model(held_out[0]).argmax(1).tolist(), strict=True)
    assert [tuple(row.values()) for row in found] == (list(truth) if text else [])
