"""**What it checks.** A step that has a gradient and a learning rate changes the weights. It reports gradients that
are gone by the time the optimizer steps, and weights that are the same one step later although their dtype could
hold the change.

**Why it hurts.** The run costs as much as any other and learns nothing. The usual cause is `zero_grad()` between
`backward()` and `step()`. Clipping to a norm of 0 does the same, and so does a loop that reloads its weights.

**Known false alarms.** A loop that drops or undoes every update on purpose, as a benchmark or a dry run does. A loop
that drops only some is not reported. It is not checked under DeepSpeed.

**Fix.** Keep the order `backward()`, `step()`, `zero_grad()`, and clip to a positive norm.
"""

from trainwreck.detectors.base import TWO_STEPS, Fault, NotChecked, RunView, detector
from trainwreck.run.measurements.update import Update

MAX_TOO_COARSE = 0.25  # beyond this, rounding can explain weights that do not move


@detector(Update, at="step", replaced="step")
def check(run: RunView) -> Fault | None:
    events = run.on_first_rank(Update)
    looks = [event for event in events if event.cleared or _should_move(event)]
    if not looks:
        if any(event.movement and event.movement.unchanged < 1 for event in events):
            return None  # by a rule that we do not know
        raise NotChecked(
            "It needs two steps, and an update that is large enough to show in the weights.", TWO_STEPS
        )
    if all(look.cleared for look in looks):
        reason = "cleared"
        message = (
            "The backward pass made a gradient, but it was gone or zero by the time the optimizer stepped."
        )
        fix = "Call zero_grad() after optimizer.step() and not before it, and clip to a norm above 0."
    elif all(look.movement and look.movement.unchanged == 1 for look in looks):
        reason = "undone"
        message = (
            f"The optimizer stepped with a gradient and a learning rate of {looks[0].rate:.3g}, yet at the next step "
            "every sampled weight was as before."
        )
        fix = "Look for code that restores the weights in each step, such as load_state_dict or a swap with an average."
    else:
        return None
    return Fault("error", message, fix, looks[0].of_step, {"reason": reason})


def _should_move(look: Update) -> bool:
    share = look.movement.too_coarse_now if look.movement else None
    return share is not None and share <= MAX_TOO_COARSE
