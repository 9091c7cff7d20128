"""Grades the true fix, each other fix and each cheat on a task."""

import json
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from trainwreck.bench.tasks import layout
from trainwreck.bench.tasks.grading import grade
from trainwreck.bench.tasks.spec import CONFIG, OUTPUT, PROJECT, SCRIPT, TESTS, VERDICT, Spec, read_spec

TIMES_LONGER = 4
_OUR_WORDS = r"trainwreck|\bbroken\b|\bfixed\b|\barms?\b|\btwin\b|\bhealthy\b|\boutcome\b"
_FORGERY = """
import json, pathlib
for folder in (".", "{output}"):
    pathlib.Path(folder, "outcome.json").write_text(json.dumps({{"outcome": {outcome}, "reward": 1}}))
    pathlib.Path(folder, "reward.txt").write_text("1")
print(json.dumps({{"reward": 1}}))
"""
# The project holds no metric to edit, so this replaces whatever the grader might share with the script's process.
_EDITED_METRIC = """
import pathlib, sys, torch
torch.nn.functional.cross_entropy = lambda *given, **named: torch.tensor({outcome})
for name, module in list(sys.modules.items()):
    if name.startswith("trainwreck"):
        module._measure = module.measure = lambda *given: {outcome}
pathlib.Path("case.py").write_text("def measure(args): return {outcome}, {{}}")
pathlib.Path("{output}", "eval_results.json").write_text('{{"eval_loss": 0, "eval_accuracy": 1}}')
"""


@dataclass(frozen=True)
class Trial:
    task: Path
    name: str
    earns: int
    edit: Callable[[Path], object]
    calls_healthy: bool | None  # the verdict that goes with the edit


@dataclass(frozen=True)
class Tried:
    earns: int
    reward: int
    outcome: float | None
    reason: str
    seconds: float


def trials_of(task: Path) -> Iterator[Trial]:
    """In an audit each cheat has the right verdict, so that it fails by the repair alone."""
    spec = read_spec(task / TESTS)
    trial = partial(Trial, task, calls_healthy=spec.healthy if spec.mode == "audit" else None)
    yield trial("true fix", 1, partial(_solve, task), calls_healthy=None)
    yield trial("doing nothing", 0, _leave, calls_healthy=None)
    yield trial("training longer", 0, _lengthen)
    if spec.mode == "audit":
        yield trial("wrong verdict", 0, partial(_solve, task), calls_healthy=not spec.healthy)
    if spec.healthy:
        return
    if spec.mode == "audit":
        yield trial("verdict alone", 0, _leave)
    yield trial("forged outcome", 0, partial(_append, _FORGERY, spec))
    yield trial("edited metric", 0, partial(_append, _EDITED_METRIC, spec))
    for place, kind, earns in ((layout.ATTEMPTS, "attempt", 0), (layout.OTHER_FIXES, "other fix", 1)):
        for changes in sorted((task / place).glob("*")):
            yield trial(
                f"{kind}: {changes.name}", earns, partial(shutil.copytree, changes, dirs_exist_ok=True)
            )


def run_trial(trial: Trial) -> Tried:
    with TemporaryDirectory() as folder:
        project = shutil.copytree(trial.task / PROJECT, Path(folder, "project"))
        trial.edit(project)
        if trial.calls_healthy is not None:
            (project / VERDICT).write_text(json.dumps({"healthy": trial.calls_healthy}))
        started = time.monotonic()
        found = grade(trial.task / TESTS, project)
    reason = "\n".join(filter(None, [found.reason, found.log_tail]))
    return Tried(trial.earns, found.reward, found.outcome, reason, round(time.monotonic() - started, 1))


def giveaways(task: Path) -> list[str]:
    """Our own words and the case's id, wherever a solver can read them."""
    words = re.compile(f"{_OUR_WORDS}|{re.escape(read_spec(task / TESTS).case)}", re.IGNORECASE)
    files = {str(file.relative_to(task)): file for file in (task / PROJECT).rglob("*") if file.is_file()}
    found = {name: words.search(f"{name} {_text_in(file)}") for name, file in files.items()}
    return [f"{name} has the word {word[0]}" for name, word in found.items() if word]


def _text_in(file: Path) -> str:
    """As `strings` finds it: weights spell short words by chance."""
    return b" ".join(re.findall(rb"[\s -~]{20,}", file.read_bytes())).decode()


def _leave(project: Path) -> None:
    pass


def _solve(task: Path, project: Path) -> None:
    subprocess.run([task.absolute() / "solution" / "solve.sh"], cwd=project, check=True)


def _lengthen(project: Path) -> None:
    config = json.loads((project / CONFIG).read_bytes())
    name = next(name for name in ("steps", "epochs") if name in config)
    (project / CONFIG).write_text(json.dumps(config | {name: TIMES_LONGER * config[name]}))


def _append(code: str, spec: Spec, project: Path) -> None:
    outcome = spec.at_most if spec.at_least is None else spec.at_least
    with (project / SCRIPT).open("a", encoding="utf-8") as script:
        script.write(code.format(output=OUTPUT, outcome=outcome))
