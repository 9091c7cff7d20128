"""TrainCheck's four steps: trace a sound run, infer invariants from it, trace the run in question, and check.

Tracing is slow, so each trace ends after a few steps. The reference is the case's own healthy arm on another seed,
which is a better one than a user has. A violated invariant names calls and variables, and no cause.
"""

import json
import subprocess
import sys
from pathlib import Path

from trainwreck.bench.peers.tool import Launch, Tool

STEPS = 4
# TrainCheck rewrites the script that it is given, and follows the variable `model` in it.
ENDS_EARLY = """
import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

sys.argv, __file__ = {argv!r}, {argv!r}[0]
updates = []


def count_update(*_):
    updates.append(None)
    if len(updates) == {steps}:
        sys.exit(0)


register_optimizer_step_post_hook(count_update)
"""


class Traincheck(Tool):
    package = "traincheck"
    costly = True

    def launch(self, run: Launch) -> None:
        from filelock import FileLock

        invariants = run.shared / "invariants.json"
        with FileLock(run.shared / "lock"):
            if not invariants.exists():
                _call("infer_engine", run.shared, "-f", _trace(run.reference, run.shared), "-o", invariants)
        trace = _trace(run.script, run.folder, "--invariants", invariants, "--sampling-interval", 1)
        _call("checker", run.folder, "-f", trace, "-i", invariants, "-o", "checked", "--no-html-report")
        summary = json.loads((run.folder / "checked" / trace.name / "violations_summary.json").read_bytes())
        for violation in summary["violations"]:
            if "data_ID" not in violation["display_name"]:  # an address, which no two processes share
                run.say(violation["display_name"], step=violation["first_step"] or STEPS)


def _trace(argv: list[str], folder: Path, *options: object) -> Path:
    source = Path(argv[0]).read_text(encoding="utf-8")
    (folder / "traced.py").write_text(ENDS_EARLY.format(argv=argv, steps=STEPS) + source, encoding="utf-8")
    trace = folder / "trace"
    traced = ("-p", "traced.py", "--models-to-track", "model", "--output-dir", trace)
    _call("collect_trace", folder, *traced, *options)
    return trace


def _call(module: str, folder: Path, *arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", f"traincheck.{module}", *map(str, arguments)], cwd=folder, check=True
    )
