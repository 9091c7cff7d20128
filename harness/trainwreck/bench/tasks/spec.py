"""What the grader knows of a task. It lies in the task's tests/, which the solver never sees."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from trainwreck.errors import InputError

Mode = Literal["complaint", "audit"]
SEED = 0
SCRIPT, CONFIG, VERDICT, OUTPUT = "train.py", "config.json", "verdict.json", "output"
# In a task's folder, and in its tests/.
PROJECT, TESTS = "environment/project", "tests"
SPEC, CASE_SCRIPT, WEIGHTS = "task.json", "case.py", "weights"
TIME_LIMIT = 80.0  # seconds of training
MEASURING_LIMIT = 30.0


@dataclass(frozen=True)
class Spec:
    case: str
    revision: str
    lies_in: str | None
    mode: Mode
    healthy: bool
    arm: str  # that the project was written for
    steps: int
    measure: str
    at_least: float | None
    at_most: float | None
    versions: dict[str, str]
    imports: list[str]  # to load before the grader forks

    def is_met_by(self, outcome: float) -> bool:
        """NaN meets no bound."""
        return (self.at_least is None or outcome >= self.at_least) and (
            self.at_most is None or outcome <= self.at_most
        )

    def write(self, tests: Path) -> None:
        (tests / SPEC).write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")


def read_spec(tests: Path) -> Spec:
    try:
        return Spec(**json.loads((tests / SPEC).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{tests.parent} is no task: {TESTS}/{SPEC} cannot be read. `trainwreck export` writes tasks."
        ) from error
