"""**What it checks.** Data-parallel ranks hold the same weights after every step. Each rank records a checksum
of a sample of its trainable weights, and the checksums are compared afterwards, so no rank waits for another.

**Why it hurts.** Ranks that do not average their gradients train separate models, each on its share of the
data. Every rank's loss falls as usual. The saved model is rank 0's, and knows only rank 0's rows.

**Known false alarms.** Methods that let replicas differ on purpose (local SGD, DiLoCo), and tensor, pipeline
or expert parallelism that is written by hand with ordinary tensors. Sharded weights are not compared.

**Fix.** Call the DDP wrapper for the forward pass: the model that `accelerator.prepare` returned, and not
`model.module` or `unwrap_model(model)`. Leave `no_sync()` before a step's last backward pass.
"""

from functools import reduce

import numpy as np

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.evidence import require_ranks
from trainwreck.detectors.wording import counted, listed
from trainwreck.run.model import RECORD_AGAIN
from trainwreck.run.records.settings import Settings

# Of a typical step's change. Unlike devices can round differently, and replicas that share nothing differ by 1.
TOLERANCE = 0.02
_SYNCHRONISING = {"DistributedDataParallel", "DeepSpeedEngine"}


@detector(Settings, parts=("weights",), at="forward")
def check(run: RunView) -> Fault | None:
    require_ranks(run)
    if run.settings.get("sharded"):
        raise NotApplicable("The weights are sharded, so the ranks hold no replicas.")
    curves = [rank.curve("checksum") for rank in run.ranks]
    steps = reduce(np.intersect1d, [curve.steps[np.isfinite(curve.values)] for curve in curves])
    if not len(steps):
        raise NotChecked("No step has finite weights on every rank.", "Fix the NaN first, and record again.")
    checksums = np.array([curve.values[curve.steps.searchsorted(steps)] for curve in curves])
    starts = run.settings["first_checksum"]
    if None in starts:
        raise NotChecked("The weights before the first step were not seen.", RECORD_AGAIN)
    moved = np.sqrt(np.cumsum(np.diff(checksums[0], prepend=starts[0]) ** 2))
    apart = np.abs(checksums - checksums[0]) > TOLERANCE * moved
    if not apart.any():
        return None

    first = int(apart.any(axis=0).argmax())
    ranks = [rank.rank for rank, differs in zip(run.ranks, apart.any(axis=1), strict=True) if differs]
    wrapped = bool(_SYNCHRONISING & set(run.settings.get("wrappers", ())))
    began_equal = len(set(starts)) == 1
    message = lines(
        f"The replicas drifted apart from step {steps[first]:,}: the weights of {listed('rank', ranks)} differ from "
        f"rank {run.ranks[0].rank}'s after {apart.any(axis=0).sum():,} of {counted(len(steps), 'step')}.",
        "They began equal, so their gradients are not being averaged."
        if began_equal
        else "They never were equal.",
        None if wrapped else "The forward pass does not go through DistributedDataParallel.",
        "A saved model holds only what one rank learned from its own share of the data.",
    )
    fix = (
        "Leave no_sync() before a step's last backward pass, and change weights and rates alike on all ranks."
        if wrapped
        else "Call the wrapped model that prepare() or DistributedDataParallel returned, not the module inside it."
    )
    evidence = {"ranks": ranks, "began_equal": began_equal, "through_wrapper": wrapped}
    return Fault("error", message, fix, int(steps[first]), evidence, rank=ranks[0])
