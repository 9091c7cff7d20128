"""What is known of one property of one architecture."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from pydantic import BaseModel

Verdict = Literal["same", "differs", "by-design", "unsupported", "unbuilt"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


class ArchitectureResult(BaseModel):
    model_type: str
    head: str
    property: str
    verdict: Verdict
    model: str | None = None  # the folder or Hub name, where the config is not the type's default
    gap: float | None = None
    noise: float | None = None
    detail: str | None = None  # the evidence of a difference, or why there was no test
    source: str | None = None
    cause: str | None = None  # an id in causes.toml
    text_only: bool | None = None  # an image-text model that no image could be made for
    cpu_seconds: float | None = None

    def key(self) -> tuple[str, str, str]:
        return self.model or self.model_type, self.head, self.property

    def was_tested(self) -> bool:
        return self.verdict not in ("unsupported", "unbuilt")

    def has_raised(self) -> bool:
        return self.verdict == "unsupported" and (self.detail or "").startswith("raises ")

    def is_worse_than(self, old: "ArchitectureResult | None") -> bool:
        """A baseline excuses a difference only with the same evidence, and a test that it ran must still run."""
        if old is None:
            return self.verdict == "differs"
        if self.verdict in ("differs", "by-design"):
            return old.verdict == "same" or (self.verdict == "differs" and self.detail != old.detail)
        return old.was_tested() and not self.was_tested()


def tally(verdicts: Iterable[str], order: Sequence[str] = VERDICTS) -> str:
    counts = Counter(verdicts)
    return ", ".join(f"{name}: {counts[name]}" for name in order if counts[name])
