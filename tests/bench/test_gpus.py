"""Which GPUs each job can see. The machine's GPUs are simulated, and nothing runs on one."""

import json

import pytest

from bench.made_cases import edit
from trainwreck.bench import machine

NOTES_WHAT_IT_SEES = """
seen = [os.environ["CUDA_VISIBLE_DEVICES"], "torch.cuda" in sys.modules and sys.modules["torch"].cuda.is_initialized()]
(notes / f"{arm}-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(seen))
"""
WAITS_FOR_THE_OTHER_ARM = """
while len(list(notes.glob("*.json"))) < 2:
    time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def three_gpus(monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: ["A simulated GPU"] * 3)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def seen(bench):
    notes = {file.stem: json.loads(file.read_text()) for file in bench.notes.glob("*.json")}
    assert not any(opened for _, opened in notes.values()), "once CUDA is open, the variable has no effect"
    return {name: visible for name, (visible, _) in notes.items()}


@pytest.mark.parametrize(
    ("users", "one", "two"),
    [({}, "0", "0,1"), ({"CUDA_VISIBLE_DEVICES": "5, GPU-8f2a,3,-1,0"}, "5", "5,GPU-8f2a")],
)
def test_an_arm_sees_one_gpu_for_each_of_its_ranks(bench, users, one, two):
    folder = bench.add("made", NOTES_WHAT_IT_SEES)
    edit(folder / "case.toml", "[arms.fixed]", "[arms.fixed]\nranks = 2")
    ended = bench.run("--device", "cuda", **users)
    assert ended.returncode == 0, ended.stdout
    assert seen(bench) == {"broken-0": one, "fixed-0": two, "fixed-1": two}


def test_arms_that_run_side_by_side_get_different_gpus(bench):
    bench.add("made", NOTES_WHAT_IT_SEES + WAITS_FOR_THE_OTHER_ARM)
    assert bench.run("--device", "cuda", "--jobs", "2", "--time-limit", "60").returncode == 0
    assert seen(bench) == {"broken-0": "0", "fixed-0": "1"}


def test_ranks_share_the_gpu_where_there_is_only_one(bench, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: ["A simulated GPU"])
    bench.add("wide", NOTES_WHAT_IT_SEES, settings="ranks = 2")
    assert bench.run("--device", "cuda").returncode == 0
    assert seen(bench) == dict.fromkeys(["broken-0", "broken-1", "fixed-0", "fixed-1"], "0")


def test_an_arm_for_data_parallel_sees_the_gpus_that_it_declares(bench):
    folder = bench.add("made", NOTES_WHAT_IT_SEES)
    edit(folder / "case.toml", "[arms.broken]", "[arms.broken]\ngpus = 2")
    assert bench.run("--device", "cuda").returncode == 0
    assert seen(bench) == {"broken-0": "0,1", "fixed-0": "0"}


def test_on_the_cpu_an_arm_sees_none(bench):
    bench.add("made", NOTES_WHAT_IT_SEES)
    assert bench.run(CUDA_VISIBLE_DEVICES="0").returncode == 0
    assert seen(bench) == {"broken-0": "", "fixed-0": ""}


def test_jobs_are_forked_from_a_process_without_torch(bench):
    """Even `torch.cuda.is_available()`, which libraries call as they are imported, leaves a fork without CUDA."""
    bench.add("made", prepare="assert 'torch' not in sys.modules")
    ended = bench.run("--device", "cuda")
    assert ended.returncode == 0, ended.stdout
