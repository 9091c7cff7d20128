"""The format of `results.json`. docs/benchmark.md describes each key."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from trainwreck.bench.case import (
    BROKEN,
    FIXED,
    HEALTHY,
    Bound,
    CauseStatus,
    Fidelity,
    FirstTry,
    Harm,
    LiesIn,
    complaints,
)
from trainwreck.errors import InputError

GENERATOR = "trainwreck bench"  # near the top of each report, which tells it from a user's file of that name
OUR_TOOL = "trainwreck"
OUR_LOG_READER = "trainwreck-logs"  # the same detectors, given the log and no recording

Status = Literal["reproduced", "fixed-upstream", "not-reproduced", "skipped", "error"]
ToolStatus = Literal["ran", "not-applicable", "error"]
Curve = list[tuple[int, float | None]]  # None stands for a value that was not finite


class _Record(BaseModel):
    model_config = ConfigDict(validate_assignment=True)


class Environment(_Record):
    command: str
    date: str
    device: str
    hardware: str
    system: str
    versions: dict[str, str]
    seconds: float
    peak_memory_mb: int
    jobs: int
    reused_runs: int
    shard: tuple[int, int] | None = None  # which, counted from 1, and of how many


class RunResult(_Record):
    arm: str
    seed: int
    outcome: float | None
    bound: Bound
    met: bool | None  # None where the arm did not finish
    findings: list[dict[str, Any]]
    seconds: float
    cpu_seconds: float
    verdict: str | None = None
    fault_step: int | None = None
    figures: dict[str, float | None] = {}
    curves: dict[str, Curve] = {}
    error: str | None = None

    @property
    def alarms(self) -> list[str]:
        """The detectors that gave a warning or an error, in the order of the findings."""
        return list(
            dict.fromkeys(str(f.get("detector")) for f in self.findings if f.get("severity") != "note")
        )


class ArmSummary(_Record):
    about: str
    should_meet_bound: bool


class ToolAlarm(_Record):
    """One kind of alarm from another tool, on one arm."""

    arm: str
    kind: str
    cause: str | None
    text: str


class ToolScore(_Record):
    status: ToolStatus
    caught: bool | None
    cause_named: bool | None
    delay: float | None
    clean_runs: int
    false_alarms: int
    found_by: list[str] = []  # our commands that do as well alone: `check`, `watch` or both
    reason: str | None = None  # why it did not run
    alarms: list[ToolAlarm] = []
    # These three are of the healthy arm, and only the scoreboard has them.
    seconds: float | None = None
    plain_seconds: float | None = None  # with nothing attached; None for a tool that only reads
    changed_run: bool | None = None

    @classmethod
    def blank(cls, status: ToolStatus, reason: str | None = None) -> Self:
        scores: dict[str, Any] = dict.fromkeys(("caught", "cause_named", "delay"))
        return cls(status=status, reason=reason, clean_runs=0, false_alarms=0, **scores)


class ToolTotals(_Record):
    cases: int
    caught: int
    cause_named: int
    clean_runs: int
    false_alarms: int
    median_delay: float | None


class Admission(_Record):
    admitted: bool
    gap: float | None
    spread: float | None
    reason: str | None = None


class Failure(_Record):
    """A job that did not finish. `log` is relative to the output folder."""

    job: str
    log: str
    log_tail: str


class CaseResult(_Record):
    """A control has no fidelity, source or causes."""

    id: str
    revision: str = ""  # a digest of what it trains and how it is scored
    revision_covers: Literal["text", "code"] = "text"  # release 0.1.0 digested comments and layout too
    status: Status
    reason: str | None = None
    title: str
    family: str
    fidelity: Fidelity | None = None
    cause_status: CauseStatus | None = None
    harm: Harm | None = None
    lies_in: LiesIn | None = None
    reported: bool | None = None
    first_try: FirstTry | None = None
    source: str | None = None
    measure: str
    bound: Bound
    causes: list[str] = []
    bites_on: list[str] = []
    arms: dict[str, ArmSummary]
    models: dict[str, str] = {}  # Hub repository -> revision
    admission: Admission | None = None
    tools: dict[str, ToolScore]
    runs: list[RunResult]
    failures: list[Failure] = []
    environment: Environment | None = None  # where the case was renewed apart from the rest

    @property
    def is_control(self) -> bool:
        return BROKEN not in self.arms

    @property
    def is_gone(self) -> bool:
        """It ran on releases that hold upstream's fix, so `broken` should be healthy too."""
        return not self.is_control and self.arms[BROKEN].should_meet_bound

    @property
    def has_fault(self) -> bool:
        return not (self.is_control or self.is_gone)

    @property
    def bites(self) -> bool:
        """`broken` failed its bound on some seed, so there was something to catch."""
        return self.has_fault and any(not run.met for run in self.finished(BROKEN))

    @property
    def ran(self) -> bool:
        return self.status not in ("skipped", "error")

    @property
    def behaved(self) -> bool:
        return self.status in ("reproduced", "fixed-upstream")

    @property
    def healthy_arm(self) -> str:
        return HEALTHY if self.is_control else FIXED

    def finished(self, arm: str) -> list[RunResult]:
        return [run for run in self.runs if run.arm == arm and run.error is None]

    def outcomes(self, arm: str) -> list[float]:
        """Those that are finite."""
        return [run.outcome for run in self.finished(arm) if run.outcome is not None]

    def as_declared(self, arm: str) -> int:
        """On how many seeds the arm ended on the side of the bound that the case declares."""
        return sum(run.met == self.arms[arm].should_meet_bound for run in self.finished(arm))

    def false_alarms(self) -> list[str]:
        """Our detectors that raised an alarm on a healthy run."""
        return sorted({kind for run in self.clean_runs() for kind in run.alarms})

    def clean_runs(self) -> list[RunResult]:
        """Those on which an alarm is false."""
        arms = [self.healthy_arm] if self.bites else [self.healthy_arm, BROKEN]
        return [run for arm in arms for run in self.finished(arm) if run.met]

    @property
    def seeds(self) -> int:
        return len({run.seed for run in self.runs if run.arm in (BROKEN, self.healthy_arm)})


class Results(_Record):
    format: Literal[1]
    generator: str
    suite: str = ""  # the version of the set of cases and controls that it holds
    environment: Environment
    tools: dict[str, ToolTotals]
    cases: list[CaseResult]
    controls: list[CaseResult]

    @property
    def everything(self) -> list[CaseResult]:
        return [*self.cases, *self.controls]

    @property
    def exit_status(self) -> int:
        statuses = {case.status for case in self.everything}
        return 1 if statuses & {"not-reproduced", "error"} else 3 if "skipped" in statuses else 0


def read_results(path: Path) -> Results:
    """`path` is the file, or the output folder that holds it."""
    path = path / "results.json" if path.is_dir() else path
    try:
        return Results.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except ValidationError as error:
        raise InputError(
            f"{path} is not a results.json of this release: {complaints(error)[:300]}"
        ) from error


def results_json(results: Results) -> str:
    """Keys at their defaults are left out. Each run takes one line, so a renewal reads well as a diff."""
    return _laid_out(results.model_dump(mode="json", exclude_defaults=True)) + "\n"


def _laid_out(value: Any, depth: int = 0) -> str:
    levels_above_a_run = 4  # the document, `cases`, a case, `runs`
    if depth == levels_above_a_run or not value or not isinstance(value, dict | list):
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    if isinstance(value, dict):
        ends, items = (
            "{}",
            [f"{json.dumps(key)}: {_laid_out(item, depth + 1)}" for key, item in value.items()],
        )
    else:
        ends, items = "[]", [_laid_out(item, depth + 1) for item in value]
    margin = "\n" + " " * depth
    return ends[0] + ",".join(f"{margin} {item}" for item in items) + margin + ends[1]
