"""`inspect` shows what a classifier or a regressor was asked, and what it said."""

import pytest
import torch
from torch.nn import functional

from trainwreck.report.inspection_text import sample_facts
from unseen.parts import batches, mlp, points, train
from watching import record


def first_step(out, outputs, targets_of, loss, **options):
    torch.manual_seed(0)
    model, (inputs, classes) = mlp(outputs), points(32)
    said, targets = model(inputs).detach(), targets_of(classes)
    samples = record(lambda: train(model, batches((inputs, targets)), loss), out, **options).batches.samples(
        1
    )
    assert len(samples) == 16
    return [(sample, said[sample.row], targets[sample.row]) for sample in samples]


def test_a_classifier_has_its_label_and_prediction(tmp_path):
    for sample, logits, label in first_step(tmp_path, 4, lambda classes: classes, functional.cross_entropy):
        assert f"Label {label}, prediction {logits.argmax()}" in sample_facts(sample)


def test_a_regressor_has_its_target_and_output(tmp_path):
    for sample, output, target in first_step(
        tmp_path, 1, lambda classes: classes[:, None] / 2, functional.mse_loss
    ):
        assert sample.answers == pytest.approx({"target": target.item(), "output": output.item()}, abs=1e-6)


def test_no_text_keeps_no_labels(tmp_path):
    found = first_step(tmp_path, 4, lambda classes: classes, functional.cross_entropy, text=False)
    assert not any(sample.answers for sample, *_ in found)
