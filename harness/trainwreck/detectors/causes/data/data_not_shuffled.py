"""**What it checks.** Data that is read in order keeps the same mix. The recorder follows the histogram of each
step's tokens or class labels. A change is reported where it is far beyond the usual difference between steps,
lasts for two steps and a dozen samples, and comes with a jump in the loss. A sampler that shuffles passes.

**Why it hurts.** The model specialises on one source or class at a time, and forgets the earlier ones. The final
weights depend on what came last.

**Known false alarms.** A curriculum, or a planned change of the mix. A change of tokens that leaves the loss
alone gets a note. Nothing can be seen before the second source begins, so `trainwreck check` will not find it.

**Fix.** Shuffle across the sources. Interleave streams, since a shuffle buffer mixes only nearby rows.
"""

import numpy as np

from trainwreck.detectors.base import Fault, NotChecked, RunView, detector, lines
from trainwreck.detectors.wording import listed
from trainwreck.run.measurements.data import DataOrder, DataShift

USUAL_MULTIPLE = 4.0
MIN_DISTANCE = {"tokens": 0.03, "classes": 0.9}
SAME_CHANGE = 4  # steps
STEPS_BEFORE = 6
ORDER_STEPS = 8
JUMP_RATIO = 1.25


@detector(DataOrder, DataShift, at="trainer, loader", sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    shifts = _changes(run)
    if not shifts:
        if not run.events_of(DataOrder):
            if len(run.curve("loss")) < ORDER_STEPS:
                raise NotChecked(
                    "Too few steps were seen to tell the order of the data.",
                    f"Take at least {ORDER_STEPS} steps.",
                )
            raise NotChecked(
                "The order of the rows could not be seen, and the batches have no tokens or classes to compare.",
                "Draw the batches from a DataLoader, and pass them to the model unchanged.",
            )
        return None
    jumps = [(shift, jump) for shift in shifts if (jump := _jump(run, shift))]
    shift, jump = jumps[0] if jumps else (shifts[0], None)
    began = shift.began
    others = {other.began for other in shifts} - {began}
    what = "classes" if shift.of == "classes" else "text"
    message = lines(
        f"The data is read in order, and from step {began:,} on the batches hold other {what} than before.",
        jump and f"The loss went from {jump[0]:.3g} to {jump[1]:.3g} there.",
        f"The mix also changes at {listed('step', others)}." if others else None,
    )
    fix = (
        "Mix the sources with interleave_datasets, or shuffle the files first. A stream is never shuffled for you."
        if shift.streamed
        else "Shuffle the rows across the whole data set, as DataLoader(shuffle=True) does."
    )
    evidence = {
        **shift.measurements(),
        "loss_before_and_after": jump and list(jump),
        "other_steps": sorted(others),
    }
    return Fault("warning" if jump else "note", message, fix, began, evidence)


def _changes(run: RunView) -> list[DataShift]:
    """A change that begins within a batch is measured at two steps, and counts once on each rank."""
    changes: list[DataShift] = []
    for shift in sorted(run.events_of(DataShift), key=lambda event: (event.began, event.rank)):
        large = shift.distance > max(USUAL_MULTIPLE * shift.usual, MIN_DISTANCE[shift.of])
        known = any(one.rank == shift.rank and shift.began - one.began <= SAME_CHANGE for one in changes)
        if large and not known:
            changes.append(shift)
    return changes


def _jump(run: RunView, shift: DataShift) -> tuple[float, float] | None:
    loss = run.curve("loss").until(shift.step)
    start = int(np.searchsorted(loss.steps, shift.began))
    before, after = loss.values[max(start - STEPS_BEFORE, 0) : start], loss.values[start:]
    if not len(before) or not len(after):
        return None
    usual, now = float(np.median(before)), float(np.median(after))
    return (usual, now) if now > JUMP_RATIO * usual > 0 else None
