"""`trainwreck cases` as a user runs it."""

import json
import re
import subprocess
import textwrap
from xml.etree import ElementTree

import pytest

from bench.made_cases import HANG, edit


def test_a_sound_case_gives_a_table_and_three_reports(bench):
    bench.add("sound")
    ended = subprocess.run(bench.command("--seeds", "2"), capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert re.search(r"sound +2/2 +2/2 +no +no +- +- +0/2", ended.stdout)
    assert bench.take_starts() == ["sound broken"] * 2 + ["sound fixed"] * 2 + ["sound prepare"]
    results, case = bench.results(), bench.case("sound")
    assert {"format", "environment", "cases", "controls", "tools"} <= set(results)
    assert results["environment"]["peak_memory_mb"] > 0
    assert [(run["arm"], run["seed"], run["outcome"]) for run in case["runs"]] == [
        ("broken", 0, 5), ("fixed", 0, 1), ("broken", 1, 5.1), ("fixed", 1, 1.1)
    ]  # fmt: skip
    assert "admission" not in case
    assert ElementTree.parse(bench.out / "junit.xml").find(".//testcase").get("name") == "sound"
    assert "<svg" in (bench.out / "index.html").read_text()


def test_controls_run_by_default_and_count_as_clean_runs(bench):
    bench.add("sound")
    bench.add_control("calm")
    bench.add_control("stuck", "outcome = 9")
    ended = bench.run("--seeds", "2", "--attempts")
    assert ended.returncode == 1
    results = bench.results()
    assert [case["id"] for case in results["cases"]] == ["sound"]
    assert [(case["id"], case["status"]) for case in results["controls"]] == [
        ("calm", "reproduced"), ("stuck", "not-reproduced")
    ]  # fmt: skip
    assert [run["arm"] for run in bench.case("calm")["runs"]] == ["healthy"] * 2
    assert (results["tools"]["trainwreck"]["cases"], results["tools"]["trainwreck"]["clean_runs"]) == (1, 4)
    assert re.search(r"calm +2/2 +0/2", ended.stdout) and "stuck: does not learn" in ended.stdout
    tests = ElementTree.parse(bench.out / "junit.xml").findall(".//testcase[@classname='controls.data']")
    assert [test.find("failure") is None for test in tests] == [True, False]
    assert '<section id="calm">' in (bench.out / "index.html").read_text()
    assert [
        case["id"] for case in json.loads(bench.call("list", "--json", "--cases-dir", "cases").stdout)
    ] == ["sound"]
    assert "calm" in bench.call("list", "--controls", "--cases-dir", "cases").stdout


def test_a_half_written_folder_stops_no_run_of_another(bench):
    bench.add("sound")
    (bench.add("no-declaration") / "case.toml").unlink()
    (bench.add("no-script") / "train.py").unlink()
    (bench.add("garbled") / "case.toml").write_text("title = ")
    assert bench.run("sound").returncode == 0
    whole = bench.run()
    assert whole.returncode == 2 and "garbled/case.toml" in whole.stderr


def test_each_way_to_fail_is_told_apart_and_the_others_go_on(bench):
    bench.add("sound", "import this; assert not hasattr(this, 'seen'); this.seen = True")
    bench.add("crash", "if arm == 'broken': raise ValueError(f'no luck in {args.out} \\x1b[31m')")
    bench.add("killed", "os.kill(os.getpid(), 9)")
    bench.add("hang", HANG)
    bench.add("silent", "sys.exit()")
    bench.add("garbled", "outcome = 'high'")
    bench.add("unprepared", prepare="sys.exit('no base model')")
    bench.add("no-harm", "outcome = 1")
    bench.add("no-cure", "outcome = None")
    ended = bench.run("--time-limit", "5")
    assert ended.returncode == 1
    expected = {
        "sound": ("reproduced", ""),
        "crash": ("error", "ValueError: no luck in <run>/output"),
        "killed": ("error", "signal 9"),
        "hang": ("error", "time limit of 5 s"),
        "silent": ("error", "no outcome.json"),
        "garbled": ("error", "outcome.json is faulty"),
        "unprepared": ("error", "no base model"),
        "no-harm": ("not-reproduced", "`broken` met the bound"),
        "no-cure": ("not-reproduced", "`fixed` missed the bound"),
    }
    for name, (status, reason) in expected.items():
        assert bench.case(name)["status"] == status
        assert reason in bench.case(name).get("reason", "")
    assert "Traceback" in (bench.out / bench.case("crash")["failures"][0]["log"]).read_text()
    assert "\x1b" not in ended.stdout
    assert str(bench.home) not in json.dumps(bench.results())
    suite = ElementTree.parse(bench.out / "junit.xml").find("testsuite")
    assert (suite.get("errors"), suite.get("failures")) == ("6", "2")
    assert bench.results()["tools"]["trainwreck"]["cases"] == 2  # `no-harm` did not fail


def test_a_model_out_of_reach_skips_its_case_and_that_is_no_success(bench):
    bench.add("sound")
    bench.add("needs-model", settings='downloads = ["some/model"]')
    ended = bench.run(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(bench.home / "empty"))
    assert ended.returncode == 3
    assert bench.case("needs-model")["status"] == "skipped"
    assert "cannot download its model: some/model" in ended.stdout
    assert "1 of 2 cases (skipped: 1)" in ended.stdout


def test_with_its_model_at_hand_a_case_names_the_revision_and_a_crash_is_no_skip(bench):
    repository, revision = bench.home / "hub" / "models--some--model", "a" * 40
    (repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "snapshots" / revision / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    bench.add("sound", settings='downloads = ["some/model"]')
    bench.add("crash", settings='downloads = ["some/model"]', prepare="1 / 0")
    bench.run(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(bench.home / "hub"))
    assert bench.case("sound")["models"] == {"some/model": revision}
    assert bench.case("crash")["status"] == "error"


BUILDS = """
import json

def base(folder):
    (folder / "saw").write_text(str(hasattr(json, "changed_by_the_script")))

def faulty(folder):
    raise ValueError("no base model today")
"""


def test_a_base_model_is_built_out_of_the_scripts_reach(bench):
    (bench.home / "builds.py").write_text(BUILDS)
    # By its name, or the server would load the training libraries that the kit mentions.
    asks = "import builds, importlib; cache = importlib.import_module('trainwreck.kit.cache')\n"
    asks += "json.changed_by_the_script = True\n"
    bench.add("sound", prepare=asks + "cache.cached(builds.base); cache.cached(builds.base, json)")
    bench.add("unbuilt", prepare=asks + "cache.cached(builds.faulty)")
    bench.run(PYTHONPATH=str(bench.home), TRAINWRECK_CACHE=str(bench.home / "cache"))
    assert [file.read_text() for file in bench.home.glob("cache/*/saw")] == ["False"] * 2
    assert (bench.case("sound")["status"], bench.case("unbuilt")["status"]) == ("reproduced", "error")
    assert "no base model today" in bench.case("unbuilt")["failures"][0]["log_tail"]


def test_resume_scores_anew_and_trains_only_what_changed(bench):
    rescored, edited = bench.add("rescored"), bench.add("edited")
    assert bench.run().returncode == 0
    bench.take_starts()
    edit(rescored / "case.toml", "at_most = 2", "at_most = 9")
    edit(edited / "train.py", "else 5", "else 6")
    bench.run("--resume")
    assert bench.take_starts() == ["edited broken", "edited fixed", "edited prepare"]
    assert bench.case("rescored")["status"] == "not-reproduced"
    assert bench.case("edited")["runs"][0]["outcome"] == 6
    assert bench.results()["environment"]["reused_runs"] == 2
    bench.run("rescored")
    assert "rescored broken" in bench.take_starts()


def test_jobs_run_side_by_side(bench):
    meet = """
    (notes / arm).touch()
    while not ((notes / "broken").exists() and (notes / "fixed").exists()):
        time.sleep(0.01)
    """
    bench.add("meeting", meet)
    assert bench.run("--jobs", "2", "--time-limit", "30").returncode == 0


@pytest.mark.parametrize("name", ["index.html", "results.json", "junit.xml", "runs/mine.txt"])
def test_a_users_file_is_never_overwritten(bench, name):
    bench.add("sound")
    (bench.out / name).parent.mkdir(parents=True)
    (bench.out / name).write_text("mine")
    ended = bench.run()
    assert (ended.returncode, bench.take_starts()) == (2, [])
    assert name.split("/")[0] in ended.stderr
    assert (bench.out / name).read_text() == "mine"


def test_ranks_meet_on_loopback_and_are_recorded_and_judged(bench):
    training = """
    import psutil, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if arm == "hope" and dist.get_rank() == 1:
        raise RuntimeError("one rank fell")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(1, 9):
        inputs = torch.ones(2, 4) * (1e30 if arm == "broken" and step >= 5 else 1)
        (model(inputs) - 3).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"} and torch.get_num_threads() == 1 and dist.get_world_size() == 2
    dist.barrier()
    dist.destroy_process_group()
    """
    bench.add("ranks", training, settings="ranks = 2")
    bench.add_control("alarming", textwrap.dedent(training).replace('"broken"', '"healthy"'))
    edit(bench.root / "alarming" / "case.toml", "[outcome]", "ranks = 2\n[outcome]")
    ended = bench.run("--attempts")
    assert bench.results()["tools"]["trainwreck"]["false_alarms"] == 1
    assert re.search("alarming: false alarm on `healthy`: .*nonfinite", ended.stdout)
    case = bench.case("ranks")
    broken, fixed, hope = case["runs"]
    assert (broken.get("error"), fixed.get("error")) == (None, None)
    assert "ended with exit status 1" in hope["error"]
    assert "one rank fell" in (bench.out / case["failures"][0]["log"]).read_text()
    assert "nonfinite" in [finding["detector"] for finding in broken["findings"]]
    score = case["tools"]["trainwreck"]
    assert (score["caught"], score["delay"], score["false_alarms"]) == (True, 5 - 3, 0)
