import json
import os
import subprocess
import sys
from pathlib import Path

DECLARATION = """
title = "A made-up failure"
family = "data"
fidelity = "simulated"
cause_status = "hypothesis"
lies_in = "data"
source = "None"
symptoms = ["my slope is wrong"]
libraries = []
not_reproduced = []

[fault]
begins = 1

[outcome]
measure = "Error on new points"
at_most = 0.1

[arms.broken]
about = "Some targets are -999, for missing."
[arms.fixed]
about = "Those rows are left out."
[arms.cleaned]
about = "They are taken out of the file."
works = true
[arms.lower-rate]
about = "An attempt."
[arms.complete]
about = "No target is missing."
works = true

[task]
goal = "Fits a line."
complaint = "The slope is far off."
steps = 20
twin = "complete"
"""
SCRIPT = '''
"""The made-up failure."""
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from trainwreck.kit.project import run_project, write_rows

STEPS, RATE, MISSING = 20, 0.5, -999


def write_project(args):
    rows = [{"x": x / 4, "y": 3 * x / 4} for x in range(1, 5)]
    write_rows("data/train.jsonl", rows + [{"x": 1.0, "y": MISSING}] * (args.arm not in ("complete", "cleaned")))
    Path("base_model").mkdir()
    save_file({"slope": torch.zeros(1)}, "base_model/model.safetensors")


def train(args):
    rows = [json.loads(line) for line in Path("data/train.jsonl").read_text().splitlines()]
    if args.arm == "fixed":
        rows = [row for row in rows if row["y"] != MISSING]  # the cure
    x, y = (torch.tensor([row[name] for row in rows]) for name in "xy")
    slope = load_file("base_model/model.safetensors")["slope"].requires_grad_()
    optimizer = torch.optim.SGD([slope], 0.01 if args.arm == "lower-rate" else RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (slope * x - y).square().mean().backward()
        optimizer.step()
    Path("output").mkdir()
    save_file({"slope": slope.detach()}, "output/model.safetensors")
    return [], {}


def measure(args):
    assert not list(Path().rglob("*.bin"))
    return abs(load_file("output/model.safetensors")["slope"].item() * 7 - 21), {}


if __name__ == "__main__":
    run_project(__file__, write_project, train, measure)
'''


def python(*words, cwd=None):
    checkout = {"PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=os.environ | checkout, capture_output=True, text=True)


def write_case(shelf, script=SCRIPT, declaration=DECLARATION):
    (shelf / "missing-targets").mkdir(parents=True)
    (shelf / "missing-targets" / "case.toml").write_text(declaration)
    (shelf / "missing-targets" / "train.py").write_text(script)
    return shelf


def tasks_by_kind(out):
    index = json.loads((out / "index.json").read_text())
    return {"twin" if entry["healthy"] else entry["mode"]: out / entry["task"] for entry in index}
