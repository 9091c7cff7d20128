"""**What it checks.** What the script has marked as frozen stays still. It looks for `requires_grad = False` on a
module, and for misspellings of it on a module or a parameter, where the optimizer updates those weights all the same.
It also compares the running statistics of frozen batch norm layers with their values at the start. A change is a
warning where another model shares those layers, or only an adapter will be saved, and otherwise a note.

**Why it hurts.** Python lets you set any attribute, and torch reads only a tensor's own `requires_grad`. The layer
that was to keep its pretrained weights is trained with the rest. Batch norm updates its buffers in training mode,
whatever `requires_grad` says.

**Known false alarms.** None known.

**Fix.** Call `module.requires_grad_(False)`, and `module.eval()` after each `model.train()`.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.evidence import declarations
from trainwreck.detectors.wording import some_of
from trainwreck.run.measurements.model import Declarations, MovedBuffers
from trainwreck.run.records.settings import Settings


@detector(Settings, Declarations, MovedBuffers, at="optimizer")
def check(run: RunView) -> Fault | None:
    event = declarations(run)
    if not event.idle_flags:
        return _buffers_move(run)
    message = lines(
        f"{some_of(event.idle_flags)} is set to False, which torch does not read.",
        "Those weights get gradients, and the optimizer updates them.",
    )
    fix = "Freeze them with .requires_grad_(False), which also reaches all the parameters of a module."
    return Fault(
        "warning", message, fix, event.step - 1, {"flags": event.idle_flags}, setting="requires_grad"
    )


def _buffers_move(run: RunView) -> Fault | None:
    moved = [event for event in run.events_of(MovedBuffers) if event.moved]
    if not moved:
        return None
    harm = None
    if any(event.is_shared for event in moved):
        harm = "Another model holds the same layers, and was called with the changed statistics."
    elif run.settings.get("adapter"):
        harm = "The adapter's file will not hold them, so the reloaded model will differ from this one."
    message = lines(
        f"The running statistics of frozen batch norm layers change in training: {some_of(moved[0].names, 2)}.",
        harm,
    )
    fix = "To keep them as they were, call eval() on the frozen part after each model.train()."
    return Fault(
        "warning" if harm else "note", message, fix, moved[0].step, moved[0].measurements(), at="forward"
    )
