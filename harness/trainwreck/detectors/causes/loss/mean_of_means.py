"""**What it checks.** Under gradient accumulation every supervised token of a step counts alike, as it would in one
large batch. It measures the share of a step's weight that sits on the wrong tokens, warns from a quarter on average
over three steps or more, and gives a note from a tenth.

**Why it hurts.** Where each micro-batch is averaged by itself, a token of a short one outweighs a token of a long
one. The same total batch then trains another model when the accumulation count changes, with a bias to short answers.

**Known false alarms.** A loop that weights each sample or task alike on purpose. Ranks are not compared.

**Fix.** Sum each micro-batch's token losses, and divide by the number of supervised tokens in the whole step.
transformers' causal models do that when they are given `num_items_in_batch`.
"""

from statistics import fmean

from trainwreck.detectors.base import Fault, NotApplicable, RunView, Severity, detector, lines
from trainwreck.detectors.causes.loss.loss_misscaled import TOLERANCE, whole_steps
from trainwreck.run.measurements.update import LossScale
from trainwreck.run.records.settings import Settings

WARNING_SHARE = 0.25
NOTE_SHARE = 0.1
MIN_STEPS = 3


@detector(Settings, LossScale, parts=("batches", "sample-loss"), at="loss, trainer, backward")
def check(run: RunView) -> Fault | None:
    if "objective" in run.settings:
        raise NotApplicable("The trainer's objective is no mean over tokens.")
    steps = whole_steps(run)
    looks = [rank for look in steps.values() for rank in look]
    share = fmean(look.misplaced for look in looks)
    # Any other sum is a loss of the script's own, whose weights are not for us to judge.
    averaged = all(abs(look.applied / look.mean_of_passes - 1) <= TOLERANCE for look in looks)
    if share < NOTE_SHARE or not averaged:
        return None
    severity: Severity = "warning" if share >= WARNING_SHARE and len(steps) >= MIN_STEPS else "note"
    message = lines(
        f"Each of a step's {looks[0].passes:,} micro-batches is averaged by itself, though their numbers of "
        "supervised tokens differ.",
        f"Compared with one large batch, {share:.0%} of the loss's weighting moves from long sequences to short ones.",
    )
    fix = "Sum the token losses and divide by the supervised tokens of the whole step, or pass num_items_in_batch."
    return Fault(severity, message, fix, min(steps), {"misplaced": share, "steps": len(steps)})
