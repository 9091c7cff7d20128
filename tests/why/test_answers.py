"""Faults in plain loops, and what `why` makes of them."""

import linecache

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trainwreck.why.search import BY_CHANCE, Stopped, find_out_why
from trainwreck.why.text import why_text
from why.forked import helped, not_tried, runner, why

STEPS, BATCH, CLASSES = 24, 32, 4


def rows(ordered=False, learnable=True):
    chance = torch.Generator().manual_seed(0)
    classes = torch.arange(STEPS * BATCH) * CLASSES // (STEPS * BATCH)
    if not ordered:
        classes = classes[torch.randperm(len(classes), generator=chance)]
    centres = torch.randn(CLASSES, 16, generator=chance) * learnable
    return TensorDataset(centres[classes] + torch.randn(len(classes), 16, generator=chance), classes)


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, CLASSES))


def train(
    model=None, rate=1e-2, kind=torch.optim.Adam, loader=None, limit=None, prepare=lambda inputs: inputs
):
    model = network() if model is None else model
    optimizer = kind(model.parameters(), lr=rate)
    for inputs, classes in DataLoader(rows(), BATCH, shuffle=True) if loader is None else loader:
        loss = nn.functional.cross_entropy(model(prepare(inputs)), classes)
        loss.backward()
        if limit:
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        optimizer.zero_grad()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows(ordered=True))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.bias = network(), nn.Parameter(torch.zeros(CLASSES))

    def forward(self, inputs):
        return checkpoint(self.body, inputs, use_reentrant=True) + self.bias


def in_half_precision():
    model = network().half()
    train(model, prepare=lambda inputs: inputs.to(torch.float16))


def in_order(dataset, **settings):
    train(loader=DataLoader(dataset, BATCH, shuffle=False, **settings), rate=3e-2)


FAULTS = {
    "half": (in_half_precision, "float32", "network().half()"),
    "far-too-high": (lambda: train(rate=30.0), "lower-rate", "lr=rate"),
    "far-too-low": (lambda: train(rate=1e-8), "higher-rate", "lr=rate"),
    "choked": (lambda: train(rate=0.3, kind=torch.optim.SGD, limit=1e-4), "no-clipping", "clip_grad_norm_("),
    "sorted": (lambda: in_order(rows(ordered=True)), "shuffled", "shuffle=False"),
    "sorted-stream": (lambda: in_order(Stream(), num_workers=1), "shuffled", "DataLoader("),
    "reentrant": (lambda: train(Checkpointed()), "no-checkpointing", "checkpoint(self.body"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fix_comes_first_with_its_line(fault, tmp_path):
    script, change, line = FAULTS[fault]
    answer = why(script, tmp_path)
    assert (answer["verdict"], helped(answer)[:1]) == ("explained", [change]), answer
    assert {one["name"] for one in answer["symptoms"]} <= {one["detector"] for one in answer["findings"]}
    best = answer["experiments"][0]
    assert best["end"] < best["start"]
    assert line in linecache.getline(__file__, best["location"]["line"])


def test_a_healthy_run_is_run_once(tmp_path):
    answer = why(train, tmp_path)
    assert (answer["verdict"], answer["experiments"], answer["symptoms"]) == ("no-symptom", [], [])
    assert len(list(tmp_path.iterdir())) == 1


def test_a_rate_at_which_nothing_happens_is_no_cure(tmp_path):
    def script():
        train(rate=10.0, loader=DataLoader(rows(learnable=False), BATCH, shuffle=True))

    answer = find_out_why(runner(script, tmp_path), 1000)
    (lower,) = answer.experiments
    assert (answer.verdict, lower.change, lower.helped) == ("unexplained", "lower-rate", False)
    assert lower.course.end < 2 < answer.plain.end
    assert "may still be too high a rate" in why_text(answer)  # it did take the symptom away
    assert not any(one.applicable for one in answer.not_tried)


def test_a_change_that_does_not_take_effect_is_not_tried(tmp_path):
    class Stubborn(nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs) * 1e6
            return outputs.sum(dim=(), dtype=torch.float16).float() * 0 + outputs / 1e6

    answer = why(lambda: train(Stubborn(16, CLASSES)), tmp_path)
    assert "float32" not in [one["change"] for one in answer["experiments"]]
    assert "did not take effect" in not_tried(answer)["float32"]["reason"]


def test_a_script_that_a_change_breaks_is_not_evidence(tmp_path):
    def script():
        model = network().half()
        assert model[0].weight.dtype == torch.float16
        train(model, prepare=torch.Tensor.half)

    answer = why(script, tmp_path)
    assert answer["verdict"] == "unexplained"
    assert not_tried(answer)["float32"]["reason"] == "the script failed: it raised"


def test_no_change_gets_the_credit_for_luck(tmp_path):
    mark = tmp_path / "has-run"

    def script():
        rate = 1e-2 if mark.exists() else 30.0
        mark.touch()
        train(rate=rate, limit=0.5)

    answer = why(script, tmp_path)
    assert answer["verdict"] == "unexplained"
    assert {one["change"]: one["reason"] for one in answer["experiments"]}["no-clipping"] == BY_CHANCE


def test_what_there_is_no_time_for_is_not_ruled_out(tmp_path):
    run = runner(in_half_precision, tmp_path)

    def only_once(experiment):
        if experiment.change:
            raise Stopped("no time was left")
        return run(experiment)

    text = why_text(find_out_why(only_once, 1000))
    assert "Not tried: float32, lower-rate, as no time was left." in text
    assert "nothing is ruled out" in text


def uneven(rate):
    """Each batch costs far more or less than the last, which hides what a few steps do."""
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    for step, (inputs, classes) in enumerate(DataLoader(rows(), BATCH, shuffle=True)):
        (nn.functional.cross_entropy(model(inputs), classes) + (3, 1, 6, 2, 9, 4, 8)[step % 7]).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_cure_is_judged_against_the_untrained_model_on_the_same_batches(tmp_path):
    def script():
        uneven(30.0)

    answer = why(script, tmp_path)
    assert helped(answer) == ["lower-rate"]
