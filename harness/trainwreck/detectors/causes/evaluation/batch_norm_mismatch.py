"""**What it checks.** With one or two samples in a batch, batch norm's running statistics still describe what training
saw. From step 64 on, the recorder runs a batch in both modes and compares the outputs.

**Why it hurts.** In training, each sample is normalized by its own statistics. In eval mode it gets the average of
all of them, which the model has never seen. The training loss looks well, and the evaluation is poor.

**Known false alarms.** None known.

**Fix.** Use larger batches, `GroupNorm` or `SyncBatchNorm`, or freeze the batch norm layers. Gradient accumulation
does not help.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.model import OutputSpread

FIRST_STEP = 64  # the running statistics have settled
MIN_GAP = 0.5
LOOKS = 2


@detector(OutputSpread, at="loader, arguments", sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    looks = run.on_first_rank(OutputSpread)
    looks = [look for look in looks if look.batch_norm_gap is not None and look.step >= FIRST_STEP][-LOOKS:]
    if len(looks) < LOOKS:
        raise NotApplicable("It needs 128 steps of batch norm on batches of one or two samples.")
    gap = min(look.batch_norm_gap or 0 for look in looks)
    if gap < MIN_GAP:
        return None
    message = lines(
        f"Batch norm is trained on batches of {counted(looks[0].batch, 'sample')}, "
        "and its running statistics do not fit them.",
        f"In eval mode the model's output on a training batch is off by {gap:.0%}.",
    )
    fix = "Use larger batches, replace batch norm with GroupNorm, or keep those layers in eval mode."
    return Fault("warning", message, fix, looks[0].step, {"gap": gap}, setting="batch_size")
