"""The results of the tasks in a checkout: the checks of the grader, and each solver's patches and grades."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from trainwreck.bench.case import complaints
from trainwreck.bench.tasks.exporting import Entry
from trainwreck.errors import InputError

CHECKS, SOLVERS = Path("results/tasks/checks.json"), Path("results/tasks/solvers")
ABOUT, GRADES = "solver.toml", "grades.json"


class About(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    title: str
    method: str  # what it was given, and its budget
    model_written: bool


class Graded(Entry):
    revision: str
    reward: int
    called_healthy: bool | None
    outcome: float | None
    reason: str


GRADED = TypeAdapter(list[Graded])


@dataclass(frozen=True)
class Solver:
    name: str
    about: About
    grades: list[Graded]


def read_about(folder: Path) -> About:
    try:
        return About.model_validate(tomllib.loads((folder / ABOUT).read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        raise InputError(f"{folder / ABOUT}: {complaints(error)}") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{folder / ABOUT} must give title, method and model_written: {error}") from error


def read_grades(folder: Path) -> list[Graded]:
    return GRADED.validate_json((folder / GRADES).read_bytes()) if (folder / GRADES).exists() else []


def read_solvers(checkout: Path) -> list[Solver]:
    """Those that have been graded."""
    folders = sorted(file.parent for file in (checkout / SOLVERS).glob(f"*/{GRADES}"))
    return [Solver(folder.name, read_about(folder), read_grades(folder)) for folder in folders]
