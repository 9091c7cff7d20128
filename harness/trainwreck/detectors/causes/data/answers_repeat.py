"""**What it checks.** Where most answers are each their own, no long answer is shared by a large part of the rows,
whatever their prompts. `check` counts the whole data set, and `watch` the rows that are fed. Short answers, and tasks
with a few fixed answers, repeat by nature and are not judged.

**Why it hurts.** An API's error text or a placeholder that was saved as an answer is the easiest thing in the data to
learn. The loss falls faster than usual, and the model gives that answer to anything.

**Known false alarms.** A fixed refusal that is meant to be that common. The finding quotes the answer, and gives
its first line in a JSON, CSV or text file that the script read.

**Fix.** Read the answer. If it is junk, drop its rows or generate them again.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.dataset_counts import among, latest_counts, least_share
from trainwreck.run.measurements.dataset import DatasetCounts, RepeatedAnswer
from trainwreck.run.records.settings import Settings

FEWEST_TOKENS, FEWEST_ROWS = 8, 8
WARNING_SHARE, NOTE_SHARE = 0.15, 0.03
OPEN_ENDED = 0.7  # of the other rows have an answer of their own
FEWEST_OTHERS = 12


@detector(Settings, DatasetCounts, at="trainer, loader")
def check(run: RunView) -> Fault | None:
    counts = latest_counts(run)
    answer = counts.commonest
    share = least_share(answer.rows, counts) if answer else 0
    if answer is None or answer.rows < FEWEST_ROWS or share < NOTE_SHARE:
        return None
    others = counts.rows - counts.without_labels - answer.rows
    if answer.tokens < FEWEST_TOKENS or counts.unique_answers < max(OPEN_ENDED * others, FEWEST_OTHERS):
        raise NotApplicable("The answers are short, or few, as a classifier's are.")
    message = lines(
        f"{among(answer.rows, counts)} have one and the same answer, to different prompts.",
        None if answer.text is None else f"It is {answer.text!r}.",
        _where_it_starts(answer),
    )
    fix = "If that answer is junk, drop its rows or generate them again."
    evidence = {
        "repeated": answer.rows,
        "counted": counts.rows,
        "scope": counts.scope,
        "first_row": answer.first_row,
        "file": answer.file,
        "line": answer.line,
    }
    return Fault("warning" if share >= WARNING_SHARE else "note", message, fix, counts.step, evidence)


def _where_it_starts(answer: RepeatedAnswer) -> str | None:
    if answer.file and answer.line:
        return f"Its words first appear on line {answer.line:,} of {answer.file}."
    if answer.first_row is not None:
        return f"The first of them is row {answer.first_row:,} of the trainer's data set."
    return None
