"""**What it checks.** A `DistributedSampler` that shuffles deals its second epoch in another order than its first.

**Why it hurts.** It shuffles by the number that `set_epoch` gives it. Without that call every epoch has the same
batches, and each rank sees only its own fixed share of the data.

**Known false alarms.** None known.

**Fix.** Call `sampler.set_epoch(epoch)` at the start of each epoch.
"""

from trainwreck.detectors.base import Fault, RunView, detector
from trainwreck.run.measurements.data import Epochs


@detector(Epochs, at="loader")
def check(run: RunView) -> Fault | None:
    event = run.first(Epochs, "No second epoch of a DistributedSampler was seen.")
    if not event.same_order:
        return None
    message = (
        "The second epoch has the same batches in the same order as the first: set_epoch is never called."
    )
    return Fault("warning", message, "Call sampler.set_epoch(epoch) at the start of each epoch.", event.step)
