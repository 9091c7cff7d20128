"""**What it checks.** Different rows of the data set reach the model as different inputs. It reports a run whose first
three batches each hold one input over and over.

**Why it hurts.** The model has nothing to tell the rows apart by, and learns the commonest answer.

**Known false alarms.** A data set that repeats one row on purpose, as a test.

**Fix.** See that `__getitem__` uses its index and returns a new tensor, that `map` reads the right column, and that
truncation leaves more than a shared prompt.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.run.measurements.targets import FirstInputs

BATCHES, MIN_ROWS = 3, 8


@detector(FirstInputs, at="loader, trainer")
def check(run: RunView) -> Fault | None:
    batches = [one for one in run.on_first_rank(FirstInputs) if one.rows > 1]
    rows = sum(one.rows for one in batches)
    if len(batches) < BATCHES or rows < MIN_ROWS:
        raise NotApplicable("It needs three batches of several rows from a DataLoader.")
    if not all(one.all_alike for one in batches):
        return None
    message = lines(
        f"In each of the first {len(batches)} batches, every row reaches the model as the same input.",
        "That input is all zeros." if batches[0].size == 0 else None,
    )
    fix = "Print dataset[0] and dataset[1]. Check the index in __getitem__, any rescaling to integers, and truncation."
    return Fault("warning", message, fix, batches[0].step, {"rows": rows})
