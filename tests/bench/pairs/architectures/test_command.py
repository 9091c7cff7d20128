"""`trainwreck pairs --model`, as a user runs it, and the workers under it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from transformers import AutoConfig

from trainwreck.bench.pairs.architectures import workers
from trainwreck.bench.pairs.architectures.checks import CHECKS
from trainwreck.bench.pairs.architectures.report import report
from trainwreck.bench.pairs.architectures.sweep import Request
from trainwreck.bench.pairs.architectures.targets import Target, named_target
from trainwreck.bench.pairs.results import read_pairs
from trainwreck.bench.server import Turn, in_turn
from trainwreck.errors import InputError

BASELINE = Path(__file__).parents[4] / "results" / "pairs" / "architectures" / "pinned.json"


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "leaky"

class Model(LlamaForCausalLM):
    config_class = Config

    def forward(self, input_ids, **inputs):
        return super().forward(input_ids=input_ids.roll(-1, 1), **inputs)
"""


def test_a_sample_agrees_with_the_committed_results(tmp_path):
    AutoConfig.for_model("gpt_neox", architectures=["GPTNeoXForCausalLM"]).save_pretrained(tmp_path / "mine")
    models = [word for name in ("mixtral", "t5", "qwen2_vl", "mamba", "mine") for word in ("--model", name)]
    command = [sys.executable, "-m", "trainwreck", "pairs", *models, "--jobs", "1", "--json"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ended.returncode == 1, ended.stderr
    found = {
        (one["model_type"], one["head"], one["property"]): one
        for one in json.loads(ended.stdout)["architectures"]
    }
    assert found["mixtral", "causal-lm", "resumed"]["cause"] == "resume-skips-renamed-weights"
    assert {head for model_type, head, _ in found if model_type == "gpt_neox"} == {"causal-lm"}
    committed = {one.key(): one for one in read_pairs(BASELINE).architectures}
    assert {key: (one["verdict"], one["cause"]) for key, one in found.items()} == {
        key: (committed[key].verdict, committed[key].cause) for key in found
    }
    text = " ".join(report(read_pairs(tmp_path / "out" / "pairs"), None, Path(), in_full=True).split())
    assert "mine as causal-lm UNSAFE: resumed" in text
    assert "Instead: Load the model with `from_pretrained(checkpoint)`" in text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "holds no config.json"),
        ("{", "cannot read the config"),
        ("[]", "cannot read the config|names no model_type"),
        ("{}", "names no model_type"),
        ('{"model_type": "novel"}', "Upgrade transformers"),
        ('{"model_type": "vit"}', "none of the heads"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "refuses the config"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(InputError, match=message):
        named_target(str(tmp_path), remote_code=False, any_head=False)


def test_a_bad_name_is_named(tmp_path):
    for name, message in {"mixtrall": "Did you mean.*mixtral", "./gone": "no folder"}.items():
        with pytest.raises(InputError, match=message):
            named_target(name, remote_code=False, any_head=False)
    with pytest.raises(InputError, match="no property 'pakced'"):
        Request((), tmp_path, properties=("pakced",))


@pytest.mark.parametrize("shard", ["0/2", "3/2", "2"])
def test_a_faulty_shard_is_bad_usage(bench, shard):
    ended = bench.call("pairs", "--all-models", "--shard", shard)
    assert ended.returncode == 2 and "I/N" in ended.stderr


def test_a_folders_code_is_not_run_unasked(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel", **code}))
    with pytest.raises(InputError, match="--trust-remote-code"):
        named_target(str(tmp_path), remote_code=False, any_head=False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **code}))
    target = named_target(str(tmp_path), remote_code=False, any_head=False)
    assert verdicts(target, ["future"], Request((), tmp_path)) == ["same"]
    assert not (tmp_path / "ran").exists()


def test_a_folders_code_is_tested_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "own.py").write_text(OWN_CODE)
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "leaky", "auto_map": code}))
    target = named_target(str(tmp_path), remote_code=True, any_head=False)
    assert verdicts(target, ["future", "resumed"], Request((), tmp_path)) == [
        "later tokens reach LlamaModel",
        "same",
    ]


def verdicts(target, names, request):
    return [one.detail or one.verdict for one in run(workers.Architecture(target, causal(names), request))]


def causal(names):
    return [("causal-lm", name) for name in names]


def run(model):
    list(in_turn([Turn(1, model.run())], 1))
    return model.results()


def hog(subject):
    held = b"x" * 2**29
    time.sleep(len(held))


@pytest.mark.parametrize(
    ("check", "limits", "detail"),
    [
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), {}, "the process ended with signal 9 (Killed)"),
        (lambda _: os._exit(7), {}, "the process ended with exit status 7"),
        (hog, {"memory_limit": 0.25}, "the process took more than 0.25 GiB"),
    ],
)
def test_the_other_tests_outlive_one_that_dies(tmp_path, monkeypatch, check, limits, detail):
    monkeypatch.setitem(CHECKS, "padding", check)
    found = verdicts(Target("llama", ()), ["future", "padding", "packed"], Request((), tmp_path, **limits))
    assert found == ["same", detail, "same"]


def test_a_model_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "trainwreck.bench.pairs.architectures.testing.build", lambda *_, **__: time.sleep(1000)
    )
    found = verdicts(
        Target("llama", ()), ["future", "padding", "packed"], Request((), tmp_path, time_limit=0.1)
    )
    assert found == ["the process was still running at the time limit of 0.1 s"] * 3


def test_shards_cover_all_models_once(tmp_path):
    whole, *shards = (
        [(model.target.model_type, model.tests) for model in workers.plan(Request((), tmp_path, shard=one))]
        for one in ((1, 1), (1, 2), (2, 2))
    )
    assert len(whole) > 300
    assert sorted(one for shard in shards for one in shard) == whole


def test_resuming_runs_only_what_is_left(tmp_path, monkeypatch):
    def served(*names, resume):
        request = Request(("llama",), tmp_path, ("causal-lm",), names, resume=resume)
        return [one.verdict for one in run(*workers.plan(request))]

    assert served("future", resume=False) == ["same"]
    with next(tmp_path.glob("*.jsonl")).open("a") as file:
        file.write('\n{"model_type": "lla')
    monkeypatch.setitem(CHECKS, "future", lambda _: os._exit(1))
    assert served("future", "padding", resume=True) == ["same", "same"]
    assert served("future", resume=False) == ["unbuilt"]
