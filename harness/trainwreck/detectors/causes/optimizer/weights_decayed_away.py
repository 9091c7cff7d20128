"""**What it checks.** Weight decay has not erased the model. It reports a run whose typical weight matrix has shrunk to
a tenth of its initial size while the loss has not come down. It looks at step 32, and whenever the steps have doubled.

**Why it hurts.** `torch.optim.Adam` adds the decay to the gradient and then rescales the sum. Where the real gradient
is small, every weight moves to zero by the full learning rate at each step. `AdamW` keeps the two apart.

**Known false alarms.** None known. Weights that shrink while the loss falls are not reported.

**Fix.** Use `AdamW`, or a far smaller `weight_decay`.
"""

from trainwreck.detectors.base import Fault, RunView, detector
from trainwreck.detectors.objective import OBJECTIVE, has_stalled, require_fixed_targets
from trainwreck.run.measurements.update import WeightDecay
from trainwreck.run.records.settings import Settings

SHRUNK = 0.1


@detector(Settings, WeightDecay, *OBJECTIVE, at="optimizer, arguments", sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    last = run.require(WeightDecay, "It needs 32 steps of an optimizer with weight decay.")[-1]
    require_fixed_targets(run)
    if last.size > SHRUNK or not has_stalled(run.curve("loss").values):
        return None
    message = (
        f"weight_decay={last.decay:g} has shrunk the weight matrices to {last.size:.1g} of their initial size, "
        "and the loss has not come down."
    )
    fix = "Lower weight_decay: 0.01 is usual with AdamW."
    if last.in_gradient:
        name = run.settings.get("optimizer", "The optimizer")
        message += (
            f"\n{name} adds the decay to the gradient and rescales both, so it outweighs any small gradient."
        )
        fix = "Use AdamW, or a weight_decay of 0."
    return Fault("error", message, fix, run.first_step, last.measurements(), setting="weight_decay")
