"""`watch` and `check` on a script that knows nothing of them, through real launchers."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import trainwreck
from trainwreck.run.recording import read_recording

SCRIPT = str(Path(__file__).with_name("script.py"))
TRAINWRECK = [sys.executable, "-m", "trainwreck"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}


def run(folder, *arguments, command=TRAINWRECK):
    line = [*command, *map(str, arguments)]
    return subprocess.run(line, cwd=folder, env=LOOPBACK, capture_output=True, encoding="utf-8", timeout=300)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"--master-port={probe.getsockname()[1]}"


def test_the_script_keeps_its_flags_and_status_and_a_killed_restart_adds_to_the_folder(tmp_path):
    result = run(tmp_path, "watch", SCRIPT, "status", 12, "--out", "theirs", "--help")
    assert (result.returncode, result.stdout) == (7, "arguments: ['--out', 'theirs', '--help']\n")
    folder = tmp_path / "_trainwreck"
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    assert run(tmp_path, "watch", SCRIPT, "killed", 12).returncode == -9
    assert all(path.read_bytes() == content for path, content in before.items())
    with max(folder.glob("*.events.jsonl")).open("ab") as newest:
        newest.write(b'{"event":"step","run":0,"st')
    diagnosis = trainwreck.diagnose(folder, all_jobs=True)
    assert diagnosis.command == "script.py  # with its arguments"
    assert [(one.last_step, one.verdict) for one in diagnosis.runs][1] == (5, "findings")
    assert diagnosis.runs[0].last_step == 12
    (found,) = [finding for finding in diagnosis.findings if finding.run == 1]
    assert (found.detector, found.step, found.evidence["shape"]) == ("unfinished", 6, [4, 8])
    assert found.evidence["rows"] == [20, 21, 22, 23]
    assert found.evidence["memory"]["host_bytes"] > 10**7


def test_an_exception_is_the_scripts_own_and_the_run_is_not_clean(tmp_path):
    result = run(tmp_path, "watch", "--", sys.executable, SCRIPT, "memory", 12)
    assert result.returncode == 1
    assert "MemoryError: out of memory" in result.stderr
    assert "ended with MemoryError (out of memory)" in result.stderr


def test_stop_on_error_ends_every_rank_and_speaks_once(tmp_path):
    launch = [*TORCHRUN, free_port(), "--nproc-per-node=2", SCRIPT, "nan", 4000]
    result = run(tmp_path, "watch", "--stop-on-error", "--", *launch)
    assert result.returncode == 1
    assert result.stderr.count("error  nan-origin") == 1
    assert not (tmp_path / "done").exists()
    (recorded,) = read_recording(tmp_path / "_trainwreck")
    assert len(recorded.ranks) == 2
    assert "unfinished" not in result.stderr


def test_folders_from_two_nodes_read_as_one_run(tmp_path):
    port = free_port()
    nodes = []
    for node in (0, 1):
        launch = [*TORCHRUN, port, "--nnodes=2", f"--node-rank={node}"]
        watch = ["-m", "trainwreck", "watch", "--out", f"node{node}", SCRIPT, "none", "12"]
        nodes.append(subprocess.Popen([*launch, *watch], cwd=tmp_path, env=LOOPBACK))
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert "1 of 2 ranks" in read_recording(tmp_path / "node0")[0].blind_spots["ranks"]
    for node in (0, 1):
        shutil.copytree(tmp_path / f"node{node}", tmp_path / "both", dirs_exist_ok=True)
    diagnosis = trainwreck.diagnose(tmp_path / "both")
    assert [(one.ranks, one.last_step, one.verdict) for one in diagnosis.runs] == [(2, 12, "clean")]
    assert "replica-drift" in diagnosis.passed


def test_a_script_that_never_trains_is_undecided(tmp_path):
    (tmp_path / "hello.py").write_text("print('hello')")
    assert run(tmp_path, "watch", "hello.py").returncode == 0
    assert run(tmp_path, "diagnose").returncode == 3
    assert run(tmp_path, "check", "hello.py").returncode == 3


@pytest.mark.parametrize(
    ("trouble", "steps", "status", "last_step"), [("nan", 500, 1, 10), ("none", 7, 0, 7)]
)
def test_check_judges_the_first_steps_and_nothing_is_saved(trouble, steps, status, last_step, tmp_path):
    result = run(tmp_path, "check", "--json", SCRIPT, trouble, steps)
    assert result.returncode == status
    assert [one["last_step"] for one in json.loads(result.stdout)["runs"]] == [last_step]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["watch", "missing.py"], "there is no script missing.py"),
        (["watch", "--", "no-such-program"], "cannot run no-such-program"),
        (["watch", "--out", SCRIPT, SCRIPT], "a file is in the way"),
        (["watch", "--ignore", "nonesuch", SCRIPT], "no detector is named"),
        (["check", "--", sys.executable, "-c", "exit(5)"], "ended with status 5 before its first step"),
    ],
)
def test_bad_usage_names_its_cause(arguments, cause, tmp_path):
    result = run(tmp_path, *arguments)
    assert result.returncode == 2
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
