"""The recording's folder, the disk's last free space, and `--stop-on-error`."""

import contextlib
import errno
import os
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import trainwreck
from trainwreck.recorder.process.options import ENVIRONMENT_VARIABLE
from trainwreck.recorder.store import files, space
from trainwreck.run import folder
from trainwreck.run.measurements.context import Place
from trainwreck.run.recording import read_recording
from watching import alarms, record, watching

MB = 2**20
WATCH = [sys.executable, "-m", "trainwreck", "watch"]


def train(steps=12, nan_at=(), guard=None, pause=0.0, each_step=lambda step: None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    scaler = torch.amp.GradScaler("cpu", enabled=guard == "scaler")
    for step in range(1, steps + 1):
        inputs = torch.randn(64, 8)
        classes = inputs[:, :4].argmax(1)
        if step in nan_at:
            inputs[0, 0] = torch.nan
        loss = torch.nn.functional.cross_entropy(model(inputs), classes)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if guard == "repair":
            for weight in model.parameters():
                weight.grad.nan_to_num_(0.0)
        if guard != "skip" or loss.isfinite():
            scaler.step(optimizer)
            scaler.update()
        each_step(step)
        time.sleep(pause)
    return step


def size_of(path):
    return sum(one.stat().st_size for one in path.rglob("*") if one.is_file())


def modes(path):
    return {one: stat.S_IMODE(one.stat().st_mode) for one in (path, *path.rglob("*"))}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("out", ["_trainwreck", "new/folder", "empty", "released", "outputs", "."])
def test_the_recording_is_private_and_ignored_and_the_users_files_are_not(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "released", "outputs"):
        Path(name).mkdir(mode=0o755)
    Path("released", folder.MARKER).touch()
    theirs = {".gitignore": "*.pt\n", "outputs/config.json": "{}"}
    for name, text in theirs.items():
        Path(name).write_text(text)
    before = {name: Path(name).stat().st_mode for name in (".", "outputs")}

    for _ in range(2):
        with trainwreck.watch(out=out) as recording:
            train()
    Path(out, "model.json").touch()

    assert trainwreck.diagnose(out).runs[-1].run == 1
    ours = {path: mode for path, mode in modes(recording.path).items() if path.name != "model.json"}
    assert [path.name for path, mode in ours.items() if mode & 0o077] == [folder.MARKER] * (out == "released")
    assert before == {name: Path(name).stat().st_mode for name in before}
    assert theirs == {name: Path(name).read_text() for name in theirs}
    subprocess.run(["git", "init", "-q"], check=True)
    listed = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], text=True)
    saved = {os.path.normpath(f"{out}/model.json")} if out != "_trainwreck" else set()
    assert set(listed.split()) - {f"released/{folder.MARKER}"} == {*theirs, *saved}


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A simulated disk, whose `size` the test sets."""
    state = SimpleNamespace(size=0)

    def usage(_):
        return SimpleNamespace(total=state.size, free=max(state.size - size_of(tmp_path), 0))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(files, "LOOK_AT_THE_DISK_SECONDS", 0)
    return state


def test_a_nearly_full_disk_gets_not_one_byte(disk, tmp_path, capsys):
    disk.size = MB
    with trainwreck.watch(out=tmp_path / "out"):
        assert train() == 12
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr().err.count("left to the script") == 1


def test_a_long_run_stops_recording_at_its_share_of_the_disk(disk, tmp_path, capsys):
    disk.size = space.LAST_FREE_BYTES + 12 * MB
    with trainwreck.watch(out=tmp_path):
        assert train(200) == 200
    assert size_of(tmp_path) <= 12 * MB * space.SHARE * 1.05
    assert capsys.readouterr().err.count("left to the script") == 1
    diagnosis = trainwreck.diagnose(tmp_path)
    assert diagnosis.verdict == "undecided"
    assert 10 < diagnosis.runs[0].last_step < 200


def test_batches_are_given_back_as_the_script_fills_the_disk(disk, tmp_path):
    disk.size, sizes = 1000 * MB, []

    def save(step):
        if step == 30:
            sizes.append(size_of(next(tmp_path.glob("*.batches"))))
            disk.size = space.LAST_FREE_BYTES

    with watching(tmp_path):
        train(32, each_step=save)
    assert sizes[0] > 0 == size_of(next(tmp_path.glob("*.batches")))


def test_a_folder_that_refuses_costs_a_warning(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(folder, "open_private", refuse)
    with trainwreck.watch(out=tmp_path, stop_on_error=True):
        assert train() == 12
    assert capsys.readouterr().err.count("Read-only file system. The run goes on") == 1


def test_the_command_runs_the_script_where_it_cannot_record(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(sys.argv[1]); sys.exit(7)")
    line = [
        *WATCH,
        "--out",
        "n" * 300,
        "train.py",
        "trained",
    ]  # no file system takes that name, even from root
    ended = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (7, "trained\n")
    assert ended.stderr.count("warning: cannot record") == 1


def test_a_stop_is_announced(tmp_path, capsys):
    with pytest.raises(SystemExit), trainwreck.watch(out=tmp_path, stop_on_error=True):
        train(4000, nan_at=[5], pause=0.02)
    assert "stopped the run because of nan-origin" in capsys.readouterr().err


@pytest.mark.parametrize("guard", ["skip", "scaler", "repair"])
def test_a_loop_that_drops_its_own_nan_has_no_error_at_any_step(guard, tmp_path):
    run = record(lambda: train(40, nan_at=[12, 20, 21, 33], guard=guard), tmp_path)
    assert "stayed finite" in alarms(run)["nan-origin"].message
    for step in (12, 13, 20, 34, 40):
        assert not [name for name, found in alarms(run.until(step)).items() if found.severity == "error"]


@pytest.mark.parametrize(
    ("guard", "nan_at"), [(None, [12]), ("scaler", range(8, 13)), ("skip", range(8, 13))]
)
def test_a_nan_that_stays_is_an_error(guard, nan_at, tmp_path):
    run = record(lambda: train(nan_at=nan_at, guard=guard), tmp_path)
    assert alarms(run)["nan-origin"].severity == "error"


@contextlib.contextmanager
def under_the_command(out, monkeypatch):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, "{}")
    with watching(out):
        yield


def test_under_the_command_a_script_still_finds_its_run_in_its_own_folder(tmp_path, monkeypatch):
    with under_the_command(tmp_path / "command", monkeypatch):
        for steps in (11, 12):
            with trainwreck.watch(out=tmp_path / f"own-{steps}", text=False):
                train(steps)
            assert [run.last_step for run in trainwreck.diagnose(tmp_path / f"own-{steps}").runs] == [steps]
    runs = read_recording(tmp_path / "command")
    assert [run.last_step for run in runs] == [11, 12]
    for run in runs:
        assert {place.source for place in run.events_of(Place)} == {None}
        assert not run.batches.samples(1)[0].answers


def test_under_the_command_a_script_can_still_ask_for_a_stop(tmp_path, monkeypatch):
    with (
        pytest.raises(SystemExit),
        under_the_command(tmp_path, monkeypatch),
        trainwreck.watch(stop_on_error=True),
    ):
        train(4000, nan_at=[5], pause=0.02)
