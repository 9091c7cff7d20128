"""**What it checks.** The forward pass uses the weights as the last update left them. Autocast keeps a half-precision
copy of each weight until its outermost block ends. The recorder changes a small weight of its own at each of the first
steps, and sees whether autocast notices.

**Why it hurts.** With one `torch.autocast` block around the whole loop, every forward pass uses the first step's
copies. The optimizer moves the weights on gradients that never answer, and the loss stays where it began.

**Known false alarms.** None known.

**Fix.** Put only the forward pass and the loss inside `torch.autocast`, and `backward` and `step` after it.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.run.measurements.agreement import AutocastCache
from trainwreck.run.records.settings import Settings


@detector(Settings, AutocastCache, at="forward")
def check(run: RunView) -> Fault | None:
    event = run.first(AutocastCache, "Float32 weights were not trained for five steps inside torch.autocast.")
    if event.survived < event.updates:
        return None
    message = lines(
        "The forward pass does not see the optimizer's updates.",
        "A torch.autocast block stays open from one step to the next, and keeps its first copies of the weights.",
    )
    fix = "Enter torch.autocast anew for each forward pass, or pass cache_enabled=False to it."
    return Fault("error", message, fix, run.first_step, event.measurements(), setting="cache_enabled")
