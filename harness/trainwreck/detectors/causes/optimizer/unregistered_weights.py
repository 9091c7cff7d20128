"""**What it checks.** Every layer that takes part in the loss belongs to the model. It looks for layers in a plain list
or dict that get gradients and are in no optimizer, and for parameters that the first step used and that are gone by
the second.

**Why it hurts.** `model.parameters()` and `state_dict()` leave out such layers, so they keep their random weights and
are never saved. A layer that is built inside `forward` is drawn anew at every step.

**Known false alarms.** A fixed random layer that is kept in a list on purpose and not frozen, and meta-learning that
makes new parameters for each task.

**Fix.** Use `nn.ModuleList` or `nn.ModuleDict`, and build every layer in `__init__`.
"""

from trainwreck.detectors.base import Fault, NotChecked, RunView, detector, lines
from trainwreck.detectors.evidence import declarations
from trainwreck.detectors.wording import counted, some_of
from trainwreck.run.measurements.model import Declarations
from trainwreck.run.records.settings import Settings


@detector(Settings, Declarations, at="forward")
def check(run: RunView) -> Fault | None:
    if run.settings.get("sharded"):
        raise NotChecked(
            "The layers of a sharded model are not followed.", "Record a few steps on one device."
        )
    event = declarations(run)
    if event.unregistered:
        message = lines(
            f"The layers in {some_of(event.unregistered)} get gradients, and are neither trained nor saved.",
            "They are in a plain Python list or dict, so model.parameters() and state_dict() leave them out.",
        )
        fix = "Hold them in an nn.ModuleList or nn.ModuleDict."
    elif event.temporary:
        message = lines(
            f"{counted(event.temporary, 'parameter tensor')} of the first step no longer existed at the second.",
            "A layer is being built in the forward pass or in the loop, so it has new random weights at every step.",
        )
        fix = "Build every layer once, in __init__."
    else:
        return None
    return Fault("warning", message, fix, event.step - 1, event.measurements())
