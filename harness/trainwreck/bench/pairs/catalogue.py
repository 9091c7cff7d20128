"""The trainers, and the pairs of set-ups that each should train alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainwreck.bench.selection import require_known, using

UNSUPPORTED = "unsupported.txt"  # a set-up writes why into this file, where the libraries at hand lack it
LIBRARIES = {
    "trainer": "transformers",
    "classifier": "transformers",
    "sft": "trl",
    "dpo": "trl",
    "reward": "trl",
}
RANKS = {"two-ranks": 2, "liger": 2}
RANK_GAP = "rank_gap.txt"  # a set-up on several ranks writes into this file how far apart their weights end
# This pair is one run's two ranks. It sees a lost all-reduce even where the loss is already off.
REPLICAS = "replicas"
# Each set-up, the one that it should agree with, and the trainers that have it.
_VARIANTS = (
    ("accumulation", "plain", tuple(LIBRARIES)),
    ("two-ranks", "plain", tuple(LIBRARIES)),
    (REPLICAS, "two-ranks", tuple(LIBRARIES)),
    ("liger", "two-ranks", ("dpo",)),
    ("checkpointing", "plain", tuple(LIBRARIES)),
    ("padding-free", "plain", ("trainer", "sft", "dpo")),
    ("packed", "plain", ("sft",)),
    ("resumed", "straight", tuple(LIBRARIES)),
)


@dataclass(frozen=True)
class Pair:
    trainer: str
    variant: str
    reference: str

    @property
    def id(self) -> str:
        return f"{self.trainer}/{self.variant}"

    @property
    def names(self) -> set[str]:
        return {self.id, self.trainer, self.variant}

    @property
    def setups(self) -> tuple[str, str]:
        reference = f"{self.trainer}/{self.reference}"
        return reference, reference if self.variant == REPLICAS else self.id


PAIRS = tuple(
    Pair(trainer, variant, reference)
    for trainer in LIBRARIES
    for variant, reference, trainers in _VARIANTS
    if trainer in trainers
)


def chosen_pairs(names: Sequence[str], library: str | None) -> list[Pair]:
    require_known("pair", names, sorted({name for pair in PAIRS for name in pair.names}))
    pairs = [pair for pair in PAIRS if not names or pair.names & set(names)]
    return (
        pairs if library is None else using(library, pairs, "pairs", lambda pair: [LIBRARIES[pair.trainer]])
    )
