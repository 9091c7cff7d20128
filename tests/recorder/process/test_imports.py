"""The recorder attaches whatever a script imports first, and however."""

import subprocess
import sys

import pytest

import trainwreck
from trainwreck.recorder.process import imports

LAZILY = """
import importlib.util, sys
spec = importlib.util.find_spec("{}")
spec.loader = importlib.util.LazyLoader(spec.loader)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
"""
TRAINER_FIRST = """
from transformers import Trainer, TrainingArguments
import torch
from transformers import BertConfig, BertForSequenceClassification
torch.manual_seed(0)
sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
model = BertForSequenceClassification(BertConfig(vocab_size=30, **sizes))
rows = [{"input_ids": torch.randint(1, 15, (8,)) + 14 * (i % 2), "labels": i % 2} for i in range(96)]
settings = dict(max_steps=12, learning_rate=3e-3, report_to="none", save_strategy="no", use_cpu=True)
Trainer(model, TrainingArguments("out", **settings), train_dataset=rows).train()
"""
OWN_DATASETS = """
import torch
from torch.utils.data import DataLoader, Dataset
class Rows(Dataset):
    x = torch.randint(20, (192, 6), generator=torch.Generator().manual_seed(0))
    __len__ = lambda self: len(self.x)
    __getitem__ = lambda self, row: (self.x[row], self.x[row, 0] % 2)
"""
PLAIN_LOOP = """
from datasets import DataLoader, Rows, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(20, 4), torch.nn.Flatten(), torch.nn.Linear(24, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for inputs, labels in DataLoader(Rows(), 16, shuffle=True):
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    "files",
    [{"train": TRAINER_FIRST}, {"train": LAZILY.format("torch") + PLAIN_LOOP, "datasets": OWN_DATASETS}],
    ids=["Trainer is what imports torch", "a lazy torch, and a datasets.py of the script's own"],
)
def test_the_script_is_recorded_whole(files, tmp_path):
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    command = [sys.executable, "-m", "trainwreck", "watch", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    assert "trainwreck: warning" not in done.stderr
    (run,) = trainwreck.diagnose(tmp_path / "_trainwreck").runs
    assert (run.last_step, run.verdict) == (12, "clean")


@pytest.mark.parametrize(
    "script",
    [
        "import tw_core, tw_trainer",
        "import tw_trainer",
        "import tw_models",
        LAZILY.format("tw_trainer") + "import tw_core\nsys.modules['tw_trainer'].Trainer",
    ],
    ids=["in order", "the library first", "in a circle", "lazily"],
)
def test_a_module_is_handed_over_once_and_only_when_it_is_whole(script, tmp_path, monkeypatch):
    (tmp_path / "tw_core.py").write_text("")
    (tmp_path / "tw_trainer.py").write_text("import tw_models\nimport tw_core\nTrainer = 1")
    (tmp_path / "tw_models.py").write_text("import tw_trainer")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []

    def core_arrived(_):
        imports.when_imported("tw_trainer", lambda module: seen.append("Trainer" in vars(module)))

    imports.expect(["tw_trainer"])
    imports.when_imported("tw_core", core_arrived)
    try:
        exec(script, {})
    finally:
        for name in ("tw_core", "tw_trainer", "tw_models"):
            sys.modules.pop(name, None)
    assert seen == [True]
