"""**What it checks.** Gradient clipping acts on the step's own gradient. It follows `clip_grad_norm_` in the first
three steps. Under a GradScaler it also compares the gradient after the backward pass with the one that is applied,
however the script clips.

**Why it hurts.** Clipped before `unscale_`, a gradient is cut to `max_norm` and then divided by the loss scale, so
next to nothing is left. A call before `backward`, after `step`, or on a used-up iterator clips nothing.

**Known false alarms.** None known. A loop with several optimizers is checked only for its GradScaler.

**Fix.** Call `backward`, `scaler.unscale_(optimizer)`, `clip_grad_norm_(model.parameters(), ...)` and `step`, in that
order.
"""

from trainwreck.detectors.base import TWO_STEPS, Fault, NotChecked, RunView, detector, lines
from trainwreck.run.measurements.update import Clipping

KEPT_SHARE = 0.02
# A script that multiplies `max_norm` by the loss scale keeps a gradient of about `max_norm`.
VANISHED_NORM = 0.01
MIN_STEPS = 2


@detector(Clipping, at="clip, step", warned="no gradient clipping")
def check(run: RunView) -> Fault | None:
    events = run.require(Clipping, "No clipping was seen.")
    if fault := next(filter(None, map(_before_unscaling, events)), None):
        return fault
    calls = [event for event in events if event.calls and event.rank == events[0].rank]
    if not calls or any(event.with_gradients for event in calls):
        return None
    if any(event.optimizers > 1 for event in calls):
        raise NotChecked(
            "The clipping met no gradient in this optimizer's step, and may be meant for another.",
            "Make sure that each call of clip_grad_norm_ lies between its backward pass and its step.",
        )
    if len(calls) < MIN_STEPS:
        raise NotChecked("The clipping met no gradient, in the one step that was seen.", TWO_STEPS)
    if any(event.in_time for event in calls):
        why = "It is given no parameter that has a gradient, as with an iterator that the optimizer has used up."
        fix = "Pass a fresh model.parameters() at each call, or keep the parameters in a list."
    else:
        why = "It is called before the backward pass or after the optimizer's step."
        fix = "Call it between loss.backward() and optimizer.step()."
    message = lines("clip_grad_norm_ clips nothing.", why)
    return Fault("warning", message, fix, calls[0].step, {"norm": calls[0].norm})


def _before_unscaling(event: Clipping) -> Fault | None:
    applied = event.applied_norm
    if applied is None or not event.scale or not applied < min(KEPT_SHARE * event.norm, VANISHED_NORM):
        return None
    message = lines(
        f"The gradient is clipped before scaler.unscale_(), while it is still {event.scale:,.0f} times too large.",
        f"Its norm of {event.norm:.3g} reaches the optimizer as {applied:.3g}.",
    )
    evidence = {"norm": event.norm, "applied_norm": applied, "loss_scale": event.scale}
    return Fault("error", message, "Call scaler.unscale_(optimizer) before clipping.", event.step, evidence)
