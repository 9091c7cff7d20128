"""What `trainwreck compare` reports of two runs. The attributes are named as the keys of its JSON."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainwreck.analysis.strict_json import strict

Stage = Literal["weights", "data", "forward", "loss", "gradient", "update"]
Method = Literal["steps", "curves", "distributions"]
HeldOutVerdict = Literal["better", "worse", "alike", "mixed", "other-rows", "unknown"]


@dataclass(frozen=True)
class Difference:
    step: int
    stage: Stage
    message: str  # a sentence on each line
    rows: list[int] = field(default_factory=list)  # of the data set
    layers: list[str] = field(default_factory=list)  # or tensors, where they were measured one by one
    factor: float | None = None  # new over old, where one factor explains the difference
    unrelated: bool = False  # other random weights or other rows, so no later step can be expected to agree


@dataclass(frozen=True)
class Setting:
    name: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Distribution:
    """The medians of one figure."""

    name: str
    old: float
    new: float
    differs: bool  # by more than its spread explains


@dataclass(frozen=True)
class Findings:
    """The detectors that gave a warning or an error, from the old run to the new."""

    gone: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    remaining: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)  # in the new run, though the old run has them


@dataclass(frozen=True)
class HeldOut:
    """The loss in each run's last evaluation."""

    verdict: HeldOutVerdict  # of the new run
    old: float
    new: float
    steps: tuple[int, int]  # of the old and the new evaluation
    batches: int  # that both have, with the same inputs and labels


@dataclass(frozen=True)
class RunComparison:
    verdict: Literal["same", "differs"]
    method: Method
    first: Difference | None
    settings: list[Setting]
    steps: tuple[int, int] | None  # the first and the last that both runs have
    beyond_rounding: Difference | None = None  # the first that a change of precision does not explain
    distributions: list[Distribution] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    held_out: HeldOut | None = None

    @property
    def exit_status(self) -> int:
        return int(self.verdict == "differs")

    def to_dict(self) -> dict[str, Any]:
        return strict(self)
