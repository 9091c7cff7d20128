"""**What it checks.** Inputs and regression targets are of about the size that a network is initialized for. It looks
at inputs of a size over 30, and targets over 100. That is a warning for the `pixel_values` of a transformers model, and
where the loss turned NaN or has not fallen in 32 steps. Otherwise it is a note.

**Why it hurts.** Large inputs saturate the first layer, and make SGD diverge at any usual rate. An output cannot grow
to a large target in steps the size of the learning rate. A pretrained model has never seen such inputs.

**Known false alarms.** A model that normalizes its own input, and fails for another reason.

**Fix.** Use the model's image processor, or standardize with the training set's mean and standard deviation.
"""

import numpy as np

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.objective import OBJECTIVE, has_stalled, require_fixed_targets
from trainwreck.run.measurements.targets import FirstInputs
from trainwreck.run.measurements.update import LossOperands
from trainwreck.run.records.settings import Settings

LARGE_INPUT, LARGE_TARGET = 30, 100
MIN_STEPS = 32


@detector(
    Settings, FirstInputs, LossOperands, *OBJECTIVE, at="loader, trainer, forward", sure="once-it-lasts"
)
def check(run: RunView) -> Fault | None:
    inputs = [one for one in run.events_of(FirstInputs) if one.size is not None]
    targets = [one.regression for one in run.events_of(LossOperands) if one.regression]
    if not inputs and not targets:
        raise NotApplicable("No floating-point inputs or regression targets were seen.")
    input_size = min((one.size or 0 for one in inputs), default=0)
    target_size = min((max(abs(one.deciles[1]), abs(one.deciles[-2])) for one in targets), default=0)
    harm = _harm(run)
    if input_size > LARGE_INPUT:
        is_pixels = inputs[0].is_pixel_values
        message = (
            f"The model's {'pixel_values' if is_pixels else 'inputs'} are not normalized: "
            f"their size is about {input_size:.3g}."
        )
        fix = (
            "Run the images through the model's image processor."
            if is_pixels
            else "Rescale the inputs to a mean near 0 and a standard deviation near 1."
        )
    elif target_size > LARGE_TARGET:
        is_pixels = False
        message = f"The regression targets reach {target_size:.3g}, far beyond the outputs of a new layer."
        fix = "Standardize the targets, or train on their logarithm, and undo that on the predictions."
    else:
        return None
    evidence = {"inputs": input_size, "targets": target_size}
    return Fault(
        "warning" if harm or is_pixels else "note", lines(message, harm), fix, run.first_step, evidence
    )


def _harm(run: RunView) -> str | None:
    loss = run.curve("loss").values
    if not np.isfinite(loss[: MIN_STEPS * 4]).all():
        return "The loss then became NaN or infinite."
    try:
        require_fixed_targets(run)
    except NotApplicable:
        return None
    return "The loss has hardly fallen since." if len(loss) >= MIN_STEPS and has_stalled(loss) else None
