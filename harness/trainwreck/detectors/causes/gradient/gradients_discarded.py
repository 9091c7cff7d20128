"""**What it checks.** The gradient of each batch reaches the optimizer. It reports a loop that, in each of its first
three steps, zeroes the gradient of a batch from a DataLoader before any optimizer has stepped.

**Why it hurts.** Gradient accumulation then accumulates nothing: each step learns from its last batch alone, and the
other batches only cost time. Under accelerate's `accumulate`, the prepared optimizer's `zero_grad()` waits for the
step, but `model.zero_grad()` does not.

**Known false alarms.** A loop that takes the gradient of a second batch only to measure it. A second pass over the
same batch, as in adversarial training, is not counted. A loop that keeps the gradients and combines them itself
passes, or gets a warning where the applied gradient cannot be sampled.

**Fix.** Zero the gradients only after `optimizer.step()`.
"""

from trainwreck.detectors.base import (
    PLAIN_RUN,
    Fault,
    NotApplicable,
    NotChecked,
    RunView,
    Severity,
    detector,
    lines,
)
from trainwreck.detectors.causes.gradient.gradient_mismatch import followed_gradients
from trainwreck.run.measurements.update import BatchesUsed
from trainwreck.run.records.gradients import GradientSample
from trainwreck.run.records.settings import Settings

MIN_STEPS = 3
UNCHANGED = 0.999  # a cosine


@detector(Settings, BatchesUsed, GradientSample, at="backward")
def check(run: RunView) -> Fault | None:
    steps = run.on_first_rank(BatchesUsed)
    if len(steps) < MIN_STEPS:
        raise NotApplicable("It needs three steps on batches from a DataLoader.")
    if not all(step.discarded for step in steps):
        if run.settings.get("sharded") and any(step.used > 1 for step in steps):
            raise NotChecked("The gradients are sharded, so it is not seen when they are zeroed.", PLAIN_RUN)
        return None
    cosines = [one.cosine for one in followed_gradients(run)]
    if min(cosines, default=1) < UNCHANGED:  # the script has put the other batches' gradients back
        return None
    last = steps[-1]
    message = lines(
        "The gradients are zeroed between the backward passes of one optimizer step, so they do not accumulate.",
        f"Step {last.step:,} ran {last.used + last.discarded:,} batches, and learned from {last.used:,} of them.",
    )
    fix = (
        "Call zero_grad() only after optimizer.step(). Under accelerator.accumulate, call it on the prepared "
        "optimizer, and not on the model."
    )
    severity: Severity = "error" if cosines else "warning"
    return Fault(severity, message, fix, steps[0].step, last.measurements(), setting="zero_grad")
