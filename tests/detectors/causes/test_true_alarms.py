"""Working programs whose structure invites a guess: none gets an alarm, and no check gives a false reason."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from peft import AdaLoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from torch.nn import functional

import trainwreck
from detectors.causes.parts import FEATURES, WORDS, batches, evaluate, mlp, points, train
from recorder import tiny
from report.commands import run_command
from trainwreck.detectors.judge import judge
from trainwreck.run.model import Ending
from trainwreck.run.recording import read_recording
from trainwreck.watching.live import _sure_findings
from watching import alarms, record, watching


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def q_learning():
    """The values grow with each copy of the target network, and so does the loss."""
    online = mlp()
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 1e-2)
    for step in range(160):
        states, later = torch.randn(2, 32, FEATURES)
        with torch.no_grad():
            wanted = 0.1 + (1.3 + 0.2 * torch.randn(32)) * target(later).max(1).values
        update(optimizer, functional.mse_loss(online(states)[:, 0], wanted))
        if step % 20 == 19:
            target.load_state_dict(online.state_dict())


def actor_critic_and_temperature():
    actor, critic, temperature = mlp(1), nn.Linear(1, 1), torch.zeros(1, requires_grad=True)
    optimizers = [
        torch.optim.Adam(one, 1e-2) for one in (critic.parameters(), actor.parameters(), [temperature])
    ]
    for _ in range(40):
        states = torch.randn(16, FEATURES)
        update(optimizers[0], functional.mse_loss(critic(actor(states).detach()), states[:, :1]))
        update(optimizers[1], -critic(actor(states)).mean())
        with torch.no_grad():
            entropy = actor(states).square().mean()
        update(optimizers[2], (temperature.exp() * (1 + entropy)).mean())


def roll_out_through_several_modules():
    parts = nn.ModuleList([nn.Linear(FEATURES, FEATURES) for _ in range(3)])

    def act(state):
        for part in parts:
            state = part(state).tanh()
        return state

    with torch.no_grad():
        for _ in range(40):
            act(torch.randn(FEATURES))
    optimizer = torch.optim.Adam(parts.parameters(), 1e-2)
    for _ in range(12):
        update(optimizer, -act(torch.randn(8, FEATURES)).mean())


class TimeMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(WORDS, 16), nn.GRU(16, 16), nn.Linear(16, WORDS)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


def time_on_the_first_axis():
    """The first word of each text cannot be known, and the rest can."""
    model = TimeMajor()
    optimizer = torch.optim.Adam(model.parameters(), 3e-2)
    for _ in range(60):
        ids = (torch.randint(WORDS, (1, 16)) + torch.arange(21)[:, None]) % WORDS
        ids[0] = 0
        update(optimizer, functional.cross_entropy(model(ids[:-1]).flatten(0, 1), ids[1:].flatten()))


@pytest.mark.parametrize(
    "script",
    [q_learning, actor_critic_and_temperature, roll_out_through_several_modules, time_on_the_first_axis],
)
def test_a_working_program_gets_no_alarm_with_or_without_text(script, tmp_path):
    with watching(tmp_path):
        torch.manual_seed(0)
        script()
    assert not any("steps" in run.blind_spots for run in read_recording(tmp_path))
    for text in (True, False):
        diagnosis = trainwreck.diagnose(tmp_path, text=text)
        assert not [finding.detector for finding in diagnosis.findings if finding.is_alarm]


def test_a_tokenizer_that_is_too_large_for_the_models_embedding_is_another_models(tmp_path):
    with watching(tmp_path):
        unused = tiny.tokenizer()
        time_on_the_first_axis()
    assert unused.pad_token_id == 0 and unused.vocab_size > WORDS
    assert not [finding.detector for finding in trainwreck.diagnose(tmp_path).findings if finding.is_alarm]


@pytest.mark.parametrize(("noise", "rate", "diverges"), [(3, 1e-2, False), (3, 3, True), (1, 3, True)])
def test_a_second_data_set_that_is_harder_is_no_divergence_and_hides_none(noise, rate, diverges, tmp_path):
    def script():
        torch.manual_seed(0)
        model = mlp()
        optimizer = train(model, batches(points(1280), 32), epochs=2)
        rates = iter([1e-2] * 40 + [rate] * 40)
        second = batches(points(1280, noise), 32)
        train(
            model,
            second,
            epochs=2,
            optimizer=optimizer,
            between=lambda: optimizer.param_groups[0].update(lr=next(rates)),
        )

    found = alarms(record(script, tmp_path))
    assert found["divergence"].step > 110 if diverges else not found
    stages = trainwreck.load(tmp_path).sql("SELECT step FROM stages WHERE stage = 'next-training-set'")
    assert list(stages) == [{"step": 81}]
    assert "of 5,120 samples" in run_command("show", tmp_path).out  # both count their rows from 0
    assert json.loads(run_command("show", tmp_path, "data", "--json").out)[0]["rows"] is None


@pytest.mark.parametrize("is_one_batch", [True, False])
def test_an_adversarial_pass_is_no_accumulation(is_one_batch, tmp_path):
    def script():
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for inputs, targets in batches(points(320)):
            other = (inputs + 0.01 * torch.randn_like(inputs), targets) if is_one_batch else points(16)
            for features, classes in ((inputs, targets), other):
                functional.cross_entropy(model(features), classes).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert ("loss-misscaled" in alarms(record(script, tmp_path))) != is_one_batch


def test_the_same_climb_is_a_divergence_where_the_targets_are_fixed(tmp_path):
    rates = iter([1e-2] * 60 + [3.0] * 60)

    def script():
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        train(
            model,
            batches(points(1920)),
            optimizer=optimizer,
            between=lambda: optimizer.param_groups[0].update(lr=next(rates)),
        )

    run = record(script, tmp_path)
    found = alarms(run)["divergence"]
    assert "fp16" not in found.message  # the run is in float32

    def is_said(step):
        return any(
            one.detector == "divergence"
            for one in _sure_findings(run, step, 0, trainwreck.detectors.DETECTORS)
        )

    seen_at = next(step for step in range(60, 120) if "divergence" in alarms(run.until(step)))
    assert not is_said(seen_at) and is_said(120)


def test_an_adapter_that_is_saved_pruned_matches(tmp_path):
    def script():
        config = AdaLoraConfig(
            target_modules=["q_proj", "v_proj"], init_r=4, target_r=1, tinit=1, tfinal=2, total_step=10
        )
        model = get_peft_model(tiny.causal(), config)
        tiny.loop(model, before_update=lambda step: model.base_model.update_and_allocate(step - 1))
        model.save_pretrained(tmp_path / "adapter")

    assert "save-mismatch" not in alarms(record(script, tmp_path / "recording"))


def test_prompt_tuning_keeps_the_checks_of_its_tokens(tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    model = get_peft_model(tiny.causal().eval(), config)
    run = record(lambda: tiny.loop(model), tmp_path)
    assert {"outlier-samples", "oversized-logits", "future-leak"} <= set(judge(run).passed)
    samples = run.batches.samples(1)
    mean = sum(one.loss * one.supervised_tokens for one in samples) / sum(
        one.supervised_tokens for one in samples
    )
    assert mean == pytest.approx(run.curve("loss").values[0], rel=0.02)


def test_an_optimizer_whose_rule_is_unknown_passes_once_the_weights_move(tmp_path):
    model = mlp()
    run = record(
        lambda: train(model, batches(points(96)), optimizer=torch.optim.Adadelta(model.parameters())),
        tmp_path,
    )
    assert "update-not-applied" in judge(run).passed


def test_a_setting_is_located_in_the_config_file_or_is_only_called_there(tmp_path, monkeypatch):
    config = tmp_path / "settings.yaml"
    config.write_text("name: first\ntrain:\n  warmup_steps: 400\n")
    found = {}
    for name, arguments in (("given", [str(config)]), ("unknown", [])):
        monkeypatch.setattr("sys.argv", ["train.py", *arguments])
        settings = {"warmup_steps": 400, "max_steps": 32}
        run = record(lambda settings=settings: tiny.trainer(**settings).train(), tmp_path / name)
        found[name] = alarms(run)["schedule-out-of-step"].location
    assert (found["given"].file.endswith("settings.yaml"), found["given"].line) == (True, 3)
    assert found["unknown"].is_only_the_call and not found["given"].is_only_the_call


def test_a_nan_does_not_explain_the_climb_before_it(tmp_path):
    model, steps = mlp(), iter(range(1, 200))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def loss(logits, classes):
        step = next(steps)
        return (
            functional.cross_entropy(logits, classes)
            + max(step - 40, 0)
            + (logits.sum() * torch.nan if step == 100 else 0)
        )

    found = alarms(record(lambda: train(model, batches(points(1600)), loss, optimizer=optimizer), tmp_path))
    assert "nan-origin" in found["nonfinite"].evidence["follows_from"]
    assert "nan-origin" not in found["divergence"].evidence.get("follows_from", ())


def test_a_librarys_warning_names_the_users_line(tmp_path):
    model = mlp()
    with watching(tmp_path), pytest.warns(UserWarning, match="lr_scheduler.step") as heard:
        torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters(), 0.1), 1).step()
    assert heard[0].filename == __file__


def test_batches_of_one_are_pooled_before_an_evaluation_is_compared_with_them(tmp_path):
    def script():
        torch.manual_seed(0)
        brightness = torch.rand(400, 1)
        data = brightness + 0.02 * torch.randn(400, 64), (brightness[:, 0] > 0.5).long()
        model = nn.Linear(64, 2)
        train(model, batches([one[:200] for one in data], 1))
        evaluate(model.eval(), batches([one[200:] for one in data], 200))

    assert "evaluation-inputs-differ" in judge(record(script, tmp_path)).passed


def test_a_noisy_loop_with_no_known_plan_is_not_called_flat_while_it_runs(tmp_path):
    def script():
        torch.manual_seed(0)
        model = mlp(1)
        data = [torch.randn(80 * 32, width) for width in (FEATURES, 1)]
        train(
            model,
            batches(data, 32, shuffle=False),
            functional.mse_loss,
            epochs=3,
            optimizer=torch.optim.Adam(model.parameters(), 1e-6),
        )

    ended = record(script, tmp_path)
    running = replace(ended, ranks=[replace(rank, ending=Ending("unknown")) for rank in ended.ranks])
    assert "no-learning" in alarms(ended) and "no-learning" not in alarms(running)
