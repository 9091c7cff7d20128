"""**What it checks.** Weight decay has not erased the model. It reports a run whose typical weight matrix has shrunk to
a tenth of its initial size while the loss has not come down. It looks at step 32, and whenever the steps have doubled.

**Why it hurts.** `torch.optim.Adam` adds the decay to the gradient and then rescales the sum. Where the real gradient
is small, every weight moves to zero by the full learning rate at each step. `AdamW` keeps the two apart.

**Known false alarms.** None known. Weights that shrink while the loss falls are not reported.

**Fix.** Use `AdamW`, or a far smaller `weight_decay`.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.objective import OBJECTIVE, require_fixed_targets
from trainwreck.run.measurements.update import WeightDecay
from trainwreck.run.records.settings import Settings

SHRUNK = 0.1
STALLED = 0.8  # of the early loss


@detector(Settings, WeightDecay, *OBJECTIVE, at="optimizer, arguments", sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    looks = run.require(WeightDecay, "It needs 32 steps of an optimizer with weight decay.")
    require_fixed_targets(run)
    loss = run.curve("loss").values
    quarter = max(len(loss) // 4, 1)
    if (
        looks[-1].size > SHRUNK
        or not len(loss)
        or not loss[-quarter:].mean() >= STALLED * loss[:quarter].mean() > 0
    ):
        return None
    last = looks[-1]
    message = lines(
        f"weight_decay={last.decay:g} has shrunk the weight matrices to {last.size:.1g} of their initial size, "
        "and the loss has not come down.",
        f"{run.settings.get('optimizer', 'The optimizer')} adds the decay to the gradient and rescales both, "
        "so it outweighs any small gradient."
        if last.in_gradient
        else None,
    )
    fix = (
        "Use AdamW, or a weight_decay of 0."
        if last.in_gradient
        else "Lower weight_decay: 0.01 is usual with AdamW."
    )
    step = run.first_step
    return Fault("error", message, fix, step, last.measurements(), setting="weight_decay")
