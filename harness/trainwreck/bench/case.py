"""What a case or a healthy control declares in its `case.toml`, and where they are."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from packaging.requirements import Requirement
from packaging.version import Version
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from trainwreck.bench.releases import unmet
from trainwreck.detectors.base import Family
from trainwreck.errors import InputError

Fidelity = Literal["exact", "scaled", "simulated"]
CauseStatus = Literal["confirmed", "demonstrated", "hypothesis"]
Harm = Literal["model", "transient", "log"]
LiesIn = Literal["script", "data", "checkpoint", "library"]

BROKEN, FIXED, HEALTHY = "broken", "fixed", "healthy"
SHELVES = ("cases", "controls")
MAX_RANKS = 8
_MARKS_A_CASE = ("case.toml", "train.py")
# Ids and the names of arms become the names of folders.
NAME = r"^[a-z0-9][a-z0-9._-]*$"
Ranks = Annotated[int, Field(ge=1, le=MAX_RANKS)]


def _with_versions(text: str) -> str:
    if not Requirement(text).specifier:
        raise ValueError(f"{text!r} names no version; write it as in 'transformers<4.46'")
    return text


Releases = list[Annotated[str, AfterValidator(_with_versions)]]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Fault(_Table):
    begins: PositiveInt
    causes: list[str] = []  # empty where no detector names it yet, so that it counts as not named


class FirstTry(_Table):
    """How the detectors did on a case that was written without sight of them. It is never renewed."""

    result: Literal["named", "caught", "missed"]
    commit: str = Field(pattern=r"^[0-9a-f]{7,40}$")  # of the detectors


class Regression(_Table):
    """A bug that one release of a library brought in, and a later one fixed."""

    library: str = Field(pattern=NAME)
    before: str | None = None  # the last good release, unless the earlier ones cannot run the case
    buggy: str  # the first that has the bug
    fixed: str  # the first on which the case is healthy again

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if not Version(self.before or "0") < Version(self.buggy) < Version(self.fixed):
            raise ValueError("before, buggy and fixed must be releases in that order")
        return self

    @property
    def bites_on(self) -> str:
        return f"{self.library}>={self.buggy},<{self.fixed}"


class Bound(_Table):
    """What the outcome of a healthy run meets."""

    at_most: FiniteFloat | None = None
    at_least: FiniteFloat | None = None

    @model_validator(mode="after")
    def _has_one_side(self) -> Self:
        if (self.at_most is None) == (self.at_least is None):
            raise ValueError("give either at_most or at_least")
        return self

    @property
    def limit(self) -> float:
        return next(side for side in (self.at_most, self.at_least) if side is not None)

    def is_met_by(self, outcome: float | None) -> bool:
        """An outcome that was not finite is None, and meets no bound."""
        if outcome is None:
            return False
        return outcome <= self.limit if self.at_least is None else outcome >= self.limit

    def __str__(self) -> str:
        return f"at {'most' if self.at_least is None else 'least'} {self.limit:g}"


class Outcome(Bound):
    measure: str


class Arm(_Table):
    about: str
    ranks: Ranks | None = None
    gpus: Ranks | None = None
    works: bool = False


class Task(_Table):
    """Makes a case one that `trainwreck export` writes."""

    goal: str  # for the project's README, which both twins have
    complaint: str
    steps: PositiveInt  # the solver's budget of optimizer steps
    twin: str | None = None  # an arm that works with the code of `broken`, and other files


class _Declaration(_Table):
    title: str
    family: Family
    libraries: list[str]
    needs: Releases = []  # without these the script cannot run
    downloads: list[str] = []
    ranks: Ranks = 1
    gpus: Ranks | None = None  # for DataParallel, in which one rank uses several
    outcome: Outcome
    arms: dict[Annotated[str, Field(pattern=NAME)], Arm]


class ControlDeclaration(_Declaration):
    """`family` is that of the fault which the run resembles."""

    @model_validator(mode="after")
    def _has_one_arm(self) -> Self:
        if list(self.arms) != [HEALTHY]:
            raise ValueError(f"a control has the one arm [arms.{HEALTHY}]")
        return self


class Declaration(_Declaration):
    fidelity: Fidelity
    cause_status: CauseStatus
    harm: Harm | None = None
    lies_in: LiesIn | None = None  # where one has to look to see the fault
    reported: bool | None = None  # whether the source tells of a run that failed, or only of the mechanism
    first_try: FirstTry | None = None
    source: str
    symptoms: list[str]
    not_reproduced: list[str]
    bites_on: Releases = []  # for a bug that upstream has fixed
    regression: Regression | None = None
    fault: Fault
    task: Task | None = None

    @model_validator(mode="after")
    def _has_broken_and_fixed(self) -> Self:
        for arm in (BROKEN, FIXED):
            if arm not in self.arms:
                raise ValueError(f"[arms.{arm}] is missing")
        if self.arms[BROKEN].works:
            raise ValueError(f"[arms.{BROKEN}] cannot have works = true")
        twin = self.task and self.task.twin
        if twin and not (twin == FIXED or (twin in self.arms and self.arms[twin].works)):
            raise ValueError(f"task.twin must name {FIXED}, or an arm with works = true")
        return self


class Report(_Table):
    cases: list[str] = Field(min_length=1)  # the one with the likeliest cause first
    stack: str | None = None  # on which that first case fails, if it does not on the pinned releases


@dataclass(frozen=True)
class Case:
    folder: Path
    declared: Declaration | ControlDeclaration

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def script(self) -> Path:
        return self.folder / "train.py"

    @property
    def is_control(self) -> bool:
        return isinstance(self.declared, ControlDeclaration)

    @property
    def healthy_arm(self) -> str:
        return HEALTHY if self.is_control else FIXED

    @property
    def fault(self) -> Fault | None:
        return self.declared.fault if isinstance(self.declared, Declaration) else None

    @property
    def task(self) -> Task | None:
        return self.declared.task if isinstance(self.declared, Declaration) else None

    @property
    def regression(self) -> Regression | None:
        return self.declared.regression if isinstance(self.declared, Declaration) else None

    @property
    def bites_on(self) -> list[str]:
        listed = self.declared.bites_on if isinstance(self.declared, Declaration) else []
        return [*listed, self.regression.bites_on] if self.regression else listed

    @property
    def is_gone(self) -> bool:
        """Whether the installed libraries hold upstream's fix."""
        return bool(unmet(self.bites_on))

    @property
    def bound(self) -> Bound:
        return Bound(at_most=self.declared.outcome.at_most, at_least=self.declared.outcome.at_least)

    def arms(self, attempts: bool) -> list[str]:
        if self.is_control:
            return [HEALTHY]
        others = [arm for arm in self.declared.arms if arm not in (BROKEN, FIXED)]
        return [BROKEN, FIXED, *others] if attempts else [BROKEN, FIXED]

    def ranks(self, arm: str) -> int:
        return self.declared.arms[arm].ranks or self.declared.ranks

    def gpus(self, arm: str) -> int:
        """How many the arm sees with `--device cuda`, where the machine has as many."""
        return self.declared.arms[arm].gpus or self.declared.gpus or self.ranks(arm)

    def should_meet_bound(self, arm: str) -> bool:
        return arm == self.healthy_arm or self.declared.arms[arm].works


def shelves(home: Path) -> list[Path]:
    """The folders of a checkout that hold cases and controls."""
    return [home / name for name in SHELVES]


def shipped() -> list[Path]:
    """A wheel holds them inside the package; a checkout holds them beside harness/."""
    package = Path(__file__).resolve().parents[1]
    return shelves(package if (package / "cases").is_dir() else package.parents[1])


def case_folders(root: Path | Sequence[Path] | None = None) -> dict[str, Path]:
    """Each case and control in `root`, by id. It reads no file, so a faulty one stops nothing."""
    roots = [root] if isinstance(root, Path) else root or shipped()
    folders: dict[str, Path] = {}
    for shelf in roots:
        for folder in sorted({file.parent for name in _MARKS_A_CASE for file in shelf.glob(f"[!.]*/{name}")}):
            if folder.name in folders:
                raise InputError(f"{folders[folder.name]} and {folder} have the same id; rename one")
            folders[folder.name] = folder.absolute()
    if not folders:
        raise InputError(f"{roots[0]} holds no case: a case is a folder in it with case.toml and train.py")
    return folders


def reports(root: Path | Sequence[Path] | None = None) -> dict[str, Report]:
    """The public reports that have several cases or a page of their own, by the name that runs them."""
    files = [shelf / "reports.toml" for shelf in ([root] if isinstance(root, Path) else root or shipped())]
    found: dict[str, Report] = {}
    for file in filter(Path.is_file, files):
        with _reading(file) as document:
            found |= TypeAdapter(dict[str, Report]).validate_python(document)
    return found


def load_cases(ids: Sequence[str] = (), root: Path | Sequence[Path] | None = None) -> list[Case]:
    """The cases and controls named, by id or by report, or all of them. No other folder is read."""
    folders = case_folders(root)
    by_report = {name: report for name, report in reports(root).items() if name not in folders}
    ids = [one for name in ids for one in (by_report[name].cases if name in by_report else [name])]
    for name in ids:
        if name not in folders:
            hint = did_you_mean(name, [*folders, *by_report])
            raise InputError(f"no case is named {name!r}.{hint} `trainwreck list` shows the cases.")
    return [_load(folders[name]) for name in dict.fromkeys(ids or folders)]


def did_you_mean(name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def complaints(error: ValidationError) -> str:
    """Each fault in a document, with the key that it is under."""
    return "; ".join(
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}".removeprefix(": ")
        for fault in error.errors()
    )


def _load(folder: Path) -> Case:
    if not re.fullmatch(NAME, folder.name):
        raise InputError(f"{folder}: a case's id has only lower-case letters, digits, '-', '_' and '.'")
    if not (folder / "train.py").is_file():
        raise InputError(f"{folder} has no train.py")
    with _reading(folder / "case.toml") as document:
        arms = document.get("arms")
        is_control = isinstance(arms, dict) and HEALTHY in arms and BROKEN not in arms
        return Case(folder, (ControlDeclaration if is_control else Declaration).model_validate(document))


@contextmanager
def _reading(file: Path) -> Iterator[dict[str, Any]]:
    try:
        yield tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        raise InputError(f"{file}: {complaints(error)}") from error
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{file}: {error}") from error
