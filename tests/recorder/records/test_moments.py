"""The state of a model, or of a copy, as it is loaded, resumed, merged and saved."""

import copy
import inspect

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import trainwreck
from recorder import tiny
from report.commands import run_command
from trainwreck.run.records.state import State
from watching import record, watching

pytestmark = pytest.mark.filterwarnings("ignore")


def moved(out, phase, name):
    query = "SELECT moved FROM tensors WHERE phase = ? AND name LIKE ? ORDER BY rowid"
    return [row["moved"] for row in trainwreck.load(out).sql(query, [phase, f"%{name}"])]


def test_a_query_tells_a_reloaded_model_from_its_base(tmp_path):
    tiny.causal().save_pretrained(base := tmp_path / "base")
    lines = []

    def script():
        model = AutoModelForCausalLM.from_pretrained(base)
        tiny.trainer(model, max_steps=3).train()
        model.save_pretrained(tmp_path / "trained")
        for folder in ("trained", "base"):
            lines.append(inspect.currentframe().f_lineno + 1)
            AutoModelForCausalLM.from_pretrained(tmp_path / folder)

    record(script, out := tmp_path / "out")
    name = "layers.0.mlp.up_proj.weight"
    (saved,), (at_first, reloaded, untrained) = moved(out, "save", name), moved(out, "load", name)
    assert at_first == untrained == 0 < saved == reloaded
    later = trainwreck.load(out).sql("SELECT DISTINCT line FROM tensors WHERE phase = 'load' AND step = 3")
    assert later == [{"line": lines[0]}]
    assert f"{tiny.causal().num_parameters():,} parameters" in run_command("show", out).out


def test_a_merge_shows_which_weights_took_the_adapter(tmp_path):
    def script():
        model = get_peft_model(tiny.causal(), LoraConfig(target_modules=["q_proj"]))
        tiny.trainer(model, max_steps=3).train()
        model.save_pretrained(tmp_path / "adapter")
        PeftModel.from_pretrained(tiny.causal(), tmp_path / "adapter", "mine").merge_and_unload()

    record(script, out := tmp_path / "out")
    assert min(moved(out, "merge", "q_proj.weight")) > 0 == max(moved(out, "merge", "k_proj.weight"))
    assert moved(out, "load", "lora_B.mine.weight") == moved(out, "save", "lora_B.default.weight")
    assert min(moved(out, "load", "lora_B.mine.weight")) > 0


def test_the_few_trained_tensors_of_a_deep_model_are_sampled_in_its_copies(tmp_path):
    def make():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(400)))

    def script():
        model = make().requires_grad_(False)
        optimizer = torch.optim.SGD(model[-1].requires_grad_(True).parameters(), 0.1)
        for _ in range(20):
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.save(model.state_dict(), tmp_path / "every-step.pt")
        torch.save(model.state_dict(), tmp_path / "last.pt")
        make().load_state_dict(torch.load(tmp_path / "last.pt"))
        make().bfloat16().load_state_dict(make().state_dict())

    record(script, out := tmp_path / "out")
    for name in ("399.weight", "399.bias"):
        trained, untrained = moved(out, "load", name)
        assert untrained == 0 < trained == moved(out, "save", name)[-1]


def test_a_resumed_run_holds_what_its_checkpoint_was_given(tmp_path):
    def trainer():
        return tiny.trainer(max_steps=4, save_strategy="steps", save_steps=2, output_dir=str(tmp_path))

    record(lambda: trainer().train(), tmp_path / "first")
    record(lambda: trainer().train(str(tmp_path / "checkpoint-2")), tmp_path / "second")
    query = "SELECT name, rms FROM tensors WHERE phase = ? AND step = ?"
    saved = trainwreck.load(tmp_path / "first").sql(query, ["save", 2])
    assert saved and saved == trainwreck.load(tmp_path / "second").sql(query, ["resume", 2])


def test_torch_save_is_recorded_for_a_state_dict_and_for_no_other_dict(tmp_path):
    def script():
        model = tiny.causal()
        early = copy.deepcopy(model.state_dict())
        tiny.loop(model)
        torch.save({"epoch": 1, "model": early}, tmp_path / "stale.pt")
        torch.save({"a private sentence": torch.ones(4)}, tmp_path / "features.pt")
        torch.save(model.state_dict(), tmp_path / "last.pt")

    run = record(script, out := tmp_path / "out")
    stale, last = moved(out, "save", "layers.0.mlp.up_proj.weight")
    assert stale == 0 < last
    assert sum(state.moment == "save" for state in run.events_of(State)) == 2


def test_a_load_in_every_step_is_recorded_ever_more_rarely(tmp_path):
    model, target = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
    with watching(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(40):
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            target.load_state_dict(model.state_dict())
    rows = trainwreck.load(tmp_path).sql("SELECT DISTINCT step FROM tensors WHERE phase = 'load'")
    assert [row["step"] for row in rows] == [*range(1, 17), 32]


def test_weights_that_stand_still_have_one_rms_from_the_start_on(tmp_path):
    record(lambda: tiny.trainer(max_steps=2, learning_rate=0.0).train(), tmp_path)
    query = "SELECT count(DISTINCT phase) AS phases, max(rms) - min(rms) AS gap FROM tensors GROUP BY name"
    rows = [row for row in trainwreck.load(tmp_path).sql(query) if row["phases"] > 1]
    assert rows and all(row["gap"] < 1e-9 for row in rows)
