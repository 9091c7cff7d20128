"""Loops with no optimizer, as in PyTorch's first tutorials: every step is recorded, with its loss."""

import pytest
import torch

from recorder import emulated, tiny
from trainwreck.detectors.judge import judge
from watching import alarms, record

STEPS = 40


def in_place(weights):
    with torch.no_grad():
        for weight in weights:
            weight -= 0.1 * weight.grad


def through_data(weights):
    for weight in weights:
        weight.data.add_(weight.grad, alpha=-0.1)


def with_new_data(weights):
    for weight in weights:
        weight.data = weight.data - 0.1 * weight.grad


def to_none(model, weights):
    model.zero_grad()


def to_zero(model, weights):
    model.zero_grad(set_to_none=False)


def one_by_one(model, weights):
    for weight in weights:
        weight.grad = None


def train(update, clear, when="after", is_module=True, passes=1, losses=None, steps=STEPS, idle=False):
    torch.manual_seed(0)
    x = torch.randn(steps, passes, 16, 8)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    weights = list(model.parameters())
    unused = torch.optim.SGD(weights, 0.1) if idle else None

    def bare(inputs):
        return (inputs @ weights[0].T + weights[1]).tanh() @ weights[2].T + weights[3]

    for batches in x:
        total = 0.0
        for number, inputs in enumerate(batches):
            loss = ((model if is_module else bare)(inputs) - inputs[:, :1]).square().mean() / passes
            if when == "before" and not number:
                clear(model, weights)
            loss.backward()
            total += loss.item()
        update(weights)
        if when == "after":
            clear(model, weights)
        losses.append(total)
    return unused


@pytest.mark.parametrize("idle", [False, True], ids=["no optimizer", "an unused optimizer"])
@pytest.mark.parametrize(
    ("update", "clear", "when", "passes", "is_module", "steps"),
    [
        (in_place, to_none, "after", 1, True, STEPS),
        (in_place, to_none, "after", 1, True, 9),
        (in_place, to_zero, "after", 2, True, STEPS),
        (in_place, one_by_one, "before", 1, False, STEPS),
        (through_data, to_none, "before", 2, True, STEPS),
        (through_data, to_zero, "before", 1, True, STEPS),
        (with_new_data, one_by_one, "after", 2, False, STEPS),
    ],
)
def test_every_step_is_recorded(update, clear, when, passes, is_module, steps, idle, tmp_path):
    losses = []
    run = record(lambda: train(update, clear, when, is_module, passes, losses, steps, idle), tmp_path)
    assert list(run.curve("loss").values) == pytest.approx(losses, rel=1e-4)
    assert len(run.curve("grad_norm")) == steps
    assert not alarms(run)
    assert judge(run).verdict == "clean"


@pytest.mark.parametrize("update", [in_place, through_data])
def test_a_few_rows_of_a_large_embedding_on_a_device(update, tmp_path, monkeypatch):
    def sparse():
        model = torch.nn.Embedding(100_000, 2)
        for rows in torch.arange(40).view(10, 4):
            model(rows).exp().neg().mean().backward()
            update(model.parameters())
            model.zero_grad()

    with emulated.device_reads(monkeypatch):
        assert record(sparse, tmp_path).last_step == 10


def test_a_language_model_beside_an_unused_optimizer(tmp_path):
    def language():
        model = tiny.causal().train()
        unused = torch.optim.AdamW(model.parameters())
        for batch in tiny.loader(tiny.texts(80)):
            model(**batch).loss.backward()
            in_place(model.parameters())
            unused.zero_grad()

    run = record(language, tmp_path)
    assert (run.last_step, judge(run).verdict) == (20, "clean")
    assert "torch.optim.SGD" in judge(run).remedies["update-not-applied"]


@pytest.mark.parametrize("moves", [1, 3])
def test_weights_that_are_moved_and_put_back_before_the_optimizers_step_are_one_step(moves, tmp_path):
    """As SAM and adversarial training do."""

    def perturbed():
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for inputs in torch.randn(10, 16, 8):
            before = model.weight.detach().clone()
            for _ in range(moves):
                (model(inputs) - inputs[:, :1]).square().mean().backward()
                model.weight.data += 0.01 * model.weight.grad.sign()
                model.zero_grad()
            (model(inputs) - inputs[:, :1]).square().mean().backward()
            model.weight.data.copy_(before)
            optimizer.step()
            optimizer.zero_grad()

    run = record(perturbed, tmp_path)
    assert len(run.curve("learning_rate")) == run.last_step == 10
