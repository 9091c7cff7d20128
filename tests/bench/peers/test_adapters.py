"""Each adapter, on its real package, keeps the catches that its tool is known to make. docs/peers.md has the table."""

import shutil
from pathlib import Path

import pytest

from bench.made_cases import Bench, edit
from trainwreck.bench.results import read_results

CAUSES = {
    "all-masked": "no-supervised-tokens",
    "junk-batch": "outlier-samples",
    "optimizer-before-lora": "optimizer-misses-weights",
    "shifted-twice": "labels-misaligned",
    "pad-is-eos": "eos-never-trained",
}
CATCHES = {
    "losslint": ["junk-batch"],
    "runmedic": ["junk-batch", "optimizer-before-lora"],
    "trainproof": ["optimizer-before-lora", "shifted-twice", "pad-is-eos"],
    "guardtower": ["all-masked", "optimizer-before-lora"],
    "gradsnitch": ["optimizer-before-lora"],
    "trainscope": ["all-masked", "junk-batch"],
}
NAMED = {
    ("trainproof", "shifted-twice"),
    ("trainproof", "pad-is-eos"),
    ("guardtower", "optimizer-before-lora"),
}


def scores_on(home, faults, *arguments):
    bench = Bench(home)
    for fault in faults:
        folder = bench.add(fault)
        shutil.copy(Path(__file__).with_name("five_faults.py"), folder / "train.py")
        edit(folder / "case.toml", "outlier-samples", CAUSES[fault])
        edit(folder / "case.toml", "begins = 3", f"begins = {50 if fault == 'junk-batch' else 1}")
    ended = bench.call("peers", "--cases-dir", bench.root, "--out", bench.out, *arguments)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return {case.id: case.tools for case in read_results(bench.out).cases}


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    return scores_on(tmp_path_factory.mktemp("peers"), CAUSES, *(f"--tool={tool}" for tool in CATCHES))


@pytest.mark.parametrize(("tool", "fault"), [(tool, fault) for tool in CATCHES for fault in CATCHES[tool]])
def test_a_known_catch_is_kept(scores, tool, fault):
    score = scores[fault][tool]
    assert score.caught, score
    assert score.cause_named or (tool, fault) not in NAMED


def test_a_log_reader_is_timed_from_the_fault(scores):
    assert scores["junk-batch"]["losslint"].delay == 0
    assert scores["optimizer-before-lora"]["runmedic"].delay == 19  # it wants 20 points


def test_the_libraries_own_aids_and_output_on_a_plain_loop(tmp_path):
    tools = ["DebugUnderflowOverflow", "detect_anomaly", "library-output", "guardtower", "trainscope"]
    bench = Bench(tmp_path)
    bench.add("overflow", PLAIN_LOOP)
    ended = bench.call(
        "peers", "--cases-dir", bench.root, "--out", bench.out, *(f"--tool={t}" for t in tools)
    )
    (case,) = read_results(bench.out).cases
    assert ended.returncode == 0
    for tool in tools:
        score = case.tools[tool]
        assert (score.caught, score.delay, score.false_alarms, score.changed_run) == (True, 2, 0, False), tool


PLAIN_LOOP = """
import torch
from trainwreck.kit.script import write_outcome
torch.manual_seed(0)
model, log = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 9):
    loss = model(torch.full((2, 4), float("inf") if arm == "broken" and step == 5 else 1.0)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log.append({"step": step, "loss": loss.item()})
write_outcome(Path(args.out), outcome, log)
"""


WITH_AN_ADAPTER = """
import peft, torch, transformers
from trainwreck.kit.script import write_outcome
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", inference_mode=arm == "broken"))
model.train().enable_input_require_grads()
optimizer, ids = torch.optim.SGD(model.parameters(), lr=0.1), torch.arange(16).view(2, 8)
for step in range(4):
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
write_outcome(Path(args.out), outcome, [{"step": 1, "loss": 1.0}])
"""


def test_peft_doctor_names_a_frozen_adapter_and_is_not_scored_without_an_adapter(tmp_path):
    bench = Bench(tmp_path)
    edit(bench.add("frozen", WITH_AN_ADAPTER) / "case.toml", "outlier-samples", "adapter-frozen")
    bench.add("plain", PLAIN_LOOP)
    bench.call("peers", "--cases-dir", bench.root, "--out", bench.out, "--tool=peft-doctor")
    scores = {case.id: case.tools["peft-doctor"] for case in read_results(bench.out).cases}
    assert (scores["frozen"].cause_named, scores["frozen"].false_alarms) == (True, 0)
    assert scores["plain"].status == "not-applicable"


@pytest.mark.costly
def test_traincheck_keeps_its_catch(tmp_path):
    pytest.importorskip("traincheck")
    fault = "optimizer-before-lora"
    assert scores_on(tmp_path, [fault], "--tool=traincheck", f"--costly={fault}")[fault]["traincheck"].caught
