"""`check` probes any model, and does not take a failure that a probe caused for the script's own."""

import json

from sandbox.trials import check
from trainwreck.run.recording import read_recording

SCRIPT = """
import os, urllib.request
import torch
from torch.utils.data import DataLoader, TensorDataset

urllib.request.urlopen(os.environ["TRACKER"], b"began")
ramp = iter([0.5, 0.6, 0.7, 0.8])  # one value for each step


class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * next(ramp)


model = Net(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in DataLoader(TensorDataset(torch.randn(32, 4), torch.randn(32, 2)), 8, shuffle=True):
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_script_that_dies_of_a_probe_is_checked_again_without_it(variables, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = check(tmp_path, "--json", "--steps", 4, "--out", "kept", "train.py", **variables)
    assert result.stderr.count("held back POST") == 1
    assert "StopIteration" in result.stderr
    assert "run again without such probes" in " ".join(result.stderr.split())
    assert json.loads(result.stdout)["verdict"] == "clean"
    assert [run.last_step for run in read_recording(tmp_path / "kept")] == [4]
