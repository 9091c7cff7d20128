"""**What it checks.** A diffusion model is trained to predict what its scheduler's `prediction_type` says: the noise,
the velocity or the clean sample. It compares the loss's target with the tensors of a `DDPMScheduler` or
`DDIMScheduler`, at the first step.

**Why it hurts.** The loss falls either way. The scheduler then reads the output as another quantity, and the samples
are noise or blur.

**Known false alarms.** A script that samples with another scheduler, which is set to match. Where the training
scheduler was left at its default, `epsilon`, that is likely, and the finding is only a note.

**Fix.** Choose the target by `scheduler.config.prediction_type`, or change that setting to match.
"""

from trainwreck.detectors.base import Fault, RunView, Severity, detector
from trainwreck.run.measurements.targets import DiffusionTarget

_TARGETS = {
    "epsilon": "the noise",
    "sample": "the clean sample",
    "v_prediction": "scheduler.get_velocity(...)",
}


@detector(DiffusionTarget, at="loss, forward")
def check(run: RunView) -> Fault | None:
    events = run.require(DiffusionTarget, "No loss on a diffusers scheduler's noise or sample was seen.")
    found = events[0]
    if found.declared not in _TARGETS or any(one.trained == one.declared for one in events):
        return None
    message = (
        f"The scheduler has prediction_type={found.declared!r}, "
        f"but the loss's target is {_TARGETS[found.trained]}."
    )
    fix = f"Train on {_TARGETS[found.declared]}, or sample with prediction_type={found.trained!r}."
    severity: Severity = "note" if found.declared == "epsilon" else "warning"
    return Fault(severity, message, fix, found.step, found.measurements(), setting="prediction_type")
