"""What the detectors of the whole data set share."""

import math

from trainwreck.detectors.base import NotApplicable, RunView
from trainwreck.run.measurements.dataset import DatasetCounts

FEWEST_ROWS = 24
SIGMAS = 2
_SCOPES = {
    "all": "in the training set",
    "sampled": "in a random sample of the training set",
    "fed": "that were trained on",
}


def latest_counts(run: RunView) -> DatasetCounts:
    if run.settings.get("objective"):
        raise NotApplicable("The answers are sampled or compared, and not learned as they stand.")
    counts = run.require(DatasetCounts, "No language model was seen to train on token labels.")[-1]
    if counts.rows < FEWEST_ROWS:
        raise NotApplicable(f"{counts.rows} different rows are too few to judge a data set by.")
    if 2 * counts.with_prompt < counts.rows - counts.without_labels:
        raise NotApplicable("The rows are plain text, with no prompt and answer.")
    return counts


def least_share(count: int, counts: DatasetCounts) -> float:
    """Of the whole data set. Where only a part was seen, it allows for chance."""
    share = count / counts.rows
    return share if counts.scope == "all" else share - SIGMAS * math.sqrt(share * (1 - share) / counts.rows)


def among(count: int, counts: DatasetCounts) -> str:
    the = "" if counts.scope == "fed" else "the "  # other ranks, and later steps, have had more
    scope = "in a random sample of those that were trained on" if counts.one_in > 1 else _SCOPES[counts.scope]
    return f"{count:,} of {the}{counts.rows:,} rows {scope} ({count / counts.rows:.0%})"
