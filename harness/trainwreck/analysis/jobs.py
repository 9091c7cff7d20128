"""Chooses the runs that a command reads. By default that is the latest job: all that one command or script trained."""

from collections.abc import Sequence
from dataclasses import replace

from trainwreck.errors import InputError
from trainwreck.run.model import LabelledRun


def choose_runs(
    runs: Sequence[LabelledRun], run: int | None, all_jobs: bool
) -> tuple[list[LabelledRun], int]:
    """Each with its number in the whole folder, and how many runs of earlier jobs were left out unasked."""
    numbered = [replace(one, number=number) for number, one in enumerate(runs)]
    if run is not None and all_jobs:
        raise InputError("--run names one run, and --all takes every run. Choose one.")
    if run is not None:
        if not 0 <= run < len(runs):
            known = {0: "none", 1: "only run 0"}.get(len(runs), f"runs 0 to {len(runs) - 1}")
            raise InputError(f"there is no run {run}: it holds {known}.")
        return [numbered[run]], 0
    latest = max((one.job for one in runs), default=0)
    chosen = [one for one in numbered if all_jobs or one.job == latest]
    return chosen, len(runs) - len(chosen)


def earlier_sentence(earlier: int) -> str | None:
    runs = "1 earlier run" if earlier == 1 else f"{earlier:,} earlier runs"
    return (
        f"This is the latest job. The folder also holds {runs}: add --all, or --run N." if earlier else None
    )
