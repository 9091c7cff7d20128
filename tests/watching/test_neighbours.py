"""Jobs that share a folder judge and stop only their own runs, and the ranks of one job stop together."""

import functools
import math
import subprocess
import sys
import time
from pathlib import Path

import torch

import trainwreck
from trainwreck.recorder.process import active
from trainwreck.recorder.process.options import Options
from trainwreck.run.recording import read_recording
from trainwreck.run.records.progress import BlindSpot
from trainwreck.watching import live
from watching import watching
from watching.jobs import TIME_LIMIT, Loop, forked, join_group, wait_for

SCRIPT = str(Path(__file__).with_name("script.py"))


def rank_of(job, folder, rank, ranks):
    """The ranks never wait for each other, so only a watcher can stop them."""
    sys.stderr = (folder / f"{job}{rank}.said").open("w")
    if ranks > 1:
        join_group(folder / f"{job}.meeting", rank, ranks)
    with trainwreck.watch(out=folder / "out", stop_on_error=True, ignore=["replica-drift", "no-learning"]):
        loop, step = Loop(), 0
        while not (folder / "enough").exists():
            step += 1
            loop.step(math.nan if (job, rank, step) == ("broken", ranks - 1, 6) else 1.0)
            time.sleep(0.02)
        torch.distributed.is_initialized() and torch.distributed.barrier()


def test_two_jobs_of_two_ranks_with_a_watch_on_each(tmp_path):
    places = [("healthy", 0), ("broken", 1), ("broken", 0), ("healthy", 1)]
    with forked(*(functools.partial(rank_of, job, tmp_path, rank, 2) for job, rank in places)) as processes:
        wait_for(lambda: processes[1].exitcode and processes[2].exitcode)
        wait_for(lambda: sum(run.last_step > 5 for run in read_recording(tmp_path / "out")) == 2)
        (tmp_path / "enough").touch()
        for process in processes:
            process.join(TIME_LIMIT)
    assert [process.exitcode for process in processes] == [0, 1, 1, 0]
    said = {path.stem: path.read_text() for path in tmp_path.glob("*.said")}
    assert said["broken0"].count("error  nan-origin") == 1
    assert "error" not in said["healthy0"] + said["healthy1"]
    endings = [[rank.ending.how for rank in run.ranks] for run in read_recording(tmp_path / "out")]
    assert sorted(endings) == [["finished"] * 2, ["stopped"] * 2]
    assert not list((tmp_path / "out").glob(".stop*"))


def test_a_command_beside_a_job_that_fails(tmp_path):
    script = "import pathlib, sys; pathlib.Path('began').touch(); sys.stdin.read()"
    line = [sys.executable, "-m", "trainwreck", "watch", "--out", "out", "--stop-on-error", "--"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*line, sys.executable, "-c", script], cwd=tmp_path, text=True, **pipes) as ours:
        wait_for((tmp_path / "began").exists)
        with forked(functools.partial(rank_of, "broken", tmp_path, 0, 1)) as (neighbour,):
            neighbour.join(TIME_LIMIT)
            ours.stdin.write("enough")
        said = ours.communicate()[1]
    assert (neighbour.exitcode, ours.returncode) == (1, 0)
    assert "saw no training" in said


def test_torchrun_with_one_of_us_for_each_rank(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    watch = ["-m", "trainwreck", "watch", "--stop-on-error", SCRIPT, "nan", "4000"]
    loopback = ["env", "GLOO_SOCKET_IFNAME=lo"]
    result = subprocess.run(
        [*loopback, *launch, *watch], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 1
    assert result.stderr.count("error  nan-origin") == 1
    assert [len(run.ranks) for run in read_recording(tmp_path / "_trainwreck")] == [2]
    assert not (tmp_path / "done").exists()


def test_routine_steps_wait_and_news_is_judged_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(live.time, "monotonic", lambda: 0.0)
    judge, judged = live.LiveJudge(Options(str(tmp_path)), []), []
    original = live.judge
    monkeypatch.setattr(live, "judge", lambda run, *rest: judged.append(run) or original(run, *rest))
    with watching(tmp_path):
        loop = Loop()
        for step in range(60):
            loop.step()
            if step >= 40:
                judge.look()
            if step == 45:
                judged.clear()
        assert not judged

        why = "30 backward passes and no optimizer step were seen"
        for _ in range(2):
            active.recorder.runs.last_trained().writer.write(BlindSpot(part="steps", why=why))
            judge.look()
        assert capsys.readouterr().err.count(why) == 1

        loop.step(math.nan)
        judge.look()
        assert judge.found_error
