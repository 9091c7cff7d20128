"""**What it checks.** A state dict that is restored after more training is a copy. It reports a `load_state_dict` whose
tensors are all the model's own, where steps were taken since the last `state_dict()`.

**Why it hurts.** `state_dict()` returns the live tensors. A 'best' state that is kept that way goes on changing, and
restoring it leaves the last weights in place.

**Known false alarms.** A script that keeps the dict on purpose, changes its tensors in place, and loads it again.

**Fix.** Keep `copy.deepcopy(model.state_dict())`.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.model import StateLoaded


@detector(StateLoaded, needs_step=False, at="load")
def check(run: RunView) -> Fault | None:
    events = run.require(StateLoaded, "No state dict was loaded after training.")
    event = next((event for event in events if event.aliased_steps), None)
    if event is None:
        return None
    message = lines(
        "load_state_dict restored nothing: it was given the model's own tensors.",
        f"state_dict() makes no copy, so that dict has followed the {counted(event.aliased_steps, 'step')} since.",
    )
    return Fault(
        "error",
        message,
        "Keep copy.deepcopy(model.state_dict()).",
        event.step,
        {"steps": event.aliased_steps},
    )
