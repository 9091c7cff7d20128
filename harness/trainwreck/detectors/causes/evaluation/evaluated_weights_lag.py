"""**What it checks.** The weights that are evaluated after the last step hold what was learned. The recorder measures
where they lie between the initial and the trained weights, also in a copy of the model. It reports weights that have
come less than a quarter of the way, and a copy whose parameters have followed while its buffers are still those of the
start.

**Why it hurts.** An exponential moving average (EMA) with a decay of 0.9999 needs tens of thousands of steps to
forget its start. In a shorter run the loss falls, and the averaged model stays untrained.

**Known false alarms.** A very early checkpoint that is evaluated on purpose. An untouched base model is no finding.

**Fix.** Lower the decay, or let it warm up, so that 1 / (1 - decay) is well below the number of steps. Copy
the buffers into the average too.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.wording import counted, some_of
from trainwreck.run.measurements.evaluation import EvaluatedWeights
from trainwreck.run.records.progress import End

LAGGING = 0.25
TOWARDS = 0.3  # the cosine below which a distance is only rounding


@detector(End, EvaluatedWeights, at="evaluation, optimizer")
def check(run: RunView) -> Fault | None:
    last = [one for one in run.events_of(EvaluatedWeights) if run.finished and one.step == run.last_step]
    if not last:
        raise NotApplicable("No evaluation was seen after the last step.")
    for one in last:
        if one.stale_buffers and one.along >= LAGGING:
            message = lines(
                "The copy of the model that is evaluated has the trained parameters, and the buffers of the start.",
                f"{some_of(one.stale_buffers, 2)} changed in the trained model, and not in the copy.",
            )
            fix = "Copy model.buffers() into it as well. For batch norm, torch.optim.swa_utils.update_bn also does it."
            return Fault("warning", message, fix, one.step, one.measurements())
        if 0 < one.from_start < LAGGING and one.along > TOWARDS * one.from_start:
            message = lines(
                f"The {'copy of the model that is' if one.is_a_copy else 'weights that are'} evaluated at the end "
                f"came only {one.along:.1%} of the way from the initial weights to the trained ones.",
                "A moving average (EMA) with too high a decay does this, and so does a copy from early in the run.",
            )
            steps = len(run.curve("loss"))
            fix = (
                f"For {counted(steps, 'step')}, use a decay of {max(1 - 10 / steps, 0):.4g} or less, "
                "or let it warm up."
            )
            return Fault("warning", message, fix, one.step, one.measurements(), setting="decay")
    return None
