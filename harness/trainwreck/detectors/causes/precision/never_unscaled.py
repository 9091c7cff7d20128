"""**What it checks.** Where a GradScaler scales the loss, the scale is taken out of the gradient before the first
update: by `scaler.step`, by `scaler.unscale_`, or by the script's own division.

**Why it hurts.** The gradient stays 65,536 times too large, and so does the logged `grad_norm`. Clipping then cuts
every step to `max_norm`, SGD without clipping diverges, and a step that overflows is applied instead of skipped.
Adam and Adafactor hide the rest, so the loss may fall as usual. Before transformers 4.57, Trainer does this with
`fp16=True` whenever one process sees several GPUs.

**Known false alarms.** An optimizer that divides by the scale inside its own `step`, unknown to the scaler.

**Fix.** Call `scaler.step(optimizer)` and `scaler.update()` in place of `optimizer.step()`. With accelerate, pass the
optimizer to `accelerator.prepare`. With Trainer, upgrade transformers, use bf16, or start one process for each GPU.
"""

import math

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.run.measurements.scaling import Unscaling
from trainwreck.run.records.settings import Settings

MIN_SCALE = 4


@detector(Settings, Unscaling, at="step, trainer")
def check(run: RunView) -> Fault | None:
    if not run.settings.get("grad_scaler"):
        raise NotApplicable("No GradScaler was seen.")
    if not (events := run.events_of(Unscaling)):
        raise NotChecked(
            "The first scaled step was not measured.", "Record it with this release or a later one."
        )
    found = next(filter(_is_still_scaled, events), None)
    if found is None:
        return None
    message = lines(
        f"The loss is multiplied by a GradScaler's {found.scale:,.0f}, and the gradient is never divided by it.",
        f"Its norm of {found.norm:.3g} is clipped, logged and applied as {found.given_norm:,.0f}."
        if math.isfinite(found.norm)
        else "It overflowed, and the step was not skipped.",
    )
    if "DataParallel" in run.settings.get("wrappers", ()) and run.settings.get("fp16"):
        message += "\nTrainer has wrapped the model in DataParallel, and left the optimizer unprepared."
        fix = (
            "Upgrade to transformers 4.57 or later, or drop fp16=True, "
            "or start one process for each GPU with torchrun."
        )
        return Fault("error", message, fix, found.step, found.measurements(), setting="fp16")
    fix = "Call scaler.step(optimizer) and scaler.update(). With accelerate, pass the optimizer to prepare()."
    return Fault("error", message, fix, found.step, found.measurements())


def _is_still_scaled(event: Unscaling) -> bool:
    if event.by_the_scaler or event.given_norm is None or event.scale < MIN_SCALE:
        return False
    # Halfway between the two, on a logarithmic scale.
    return not math.isfinite(event.given_norm) or event.given_norm > event.norm * math.sqrt(event.scale)
