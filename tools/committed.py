"""The committed results, and how a new run renews them."""

from collections.abc import Collection
from pathlib import Path

from trainwreck.bench.results import Results, read_results
from trainwreck.bench.scoring import assembled

BASELINE = Path("results") / "results.json"  # in a checkout
PEERS = BASELINE.parent / "peers"  # as the next, the name of its folder in out/ too
STACKS = BASELINE.parent / "stacks"
REGRESSIONS = BASELINE.parent / "regressions"  # a folder for each case, with its results on the buggy release


def read_stacks(folder: Path) -> dict[str, Results]:
    return {file.parent.name: read_results(file) for file in sorted(folder.glob(f"*/{BASELINE.name}"))}


def renewed(old: Results | None, new: Results, ids: Collection[str]) -> Results:
    """`old`, with each case that `new` ran to its end. `ids` are the cases that the checkout now has.

    A case that was skipped or crashed measured nothing, so it never displaces a measurement.
    """
    fresh = {case.id: case for case in new.everything if case.ran}
    before = old.everything if old else ()
    kept = {case.id: case for case in before if case.id in ids and case.id not in fresh}
    environment = new.environment
    if old and kept:
        environment = old.environment
        fresh = {
            name: case.model_copy(update={"environment": new.environment}) for name, case in fresh.items()
        }
    return assembled(environment, sorted((kept | fresh).values(), key=lambda case: case.id))
