"""**What it checks.** Whether the optimizer's own arithmetic spoils float16 weights: the loss and the gradients of a
step are finite, the weights after it are not, and the optimizer's epsilon is too small for float16. A fused
optimizer stays finite, and is known by updates of more than 20 times the learning rate, which Adam cannot make.

**Why it hurts.** Adam divides by the root of a squared gradient plus epsilon. In float16 the default epsilon of
1e-8 is 0, and so is the square of any small gradient. One step then makes most weights infinite or NaN, at any
learning rate. `from_pretrained` keeps a checkpoint's dtype, so a script can train in float16 without asking for it.

**Known false alarms.** None: the weights are lost.

**Fix.** Load the trainable weights in float32, and get float16 arithmetic from autocast with a GradScaler
(`fp16=True`). With an adapter, only the adapter's weights need float32.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.nans import first_nan_origin
from trainwreck.run.measurements.update import Update
from trainwreck.run.records.gradients import NanOrigin
from trainwreck.run.records.settings import Settings

FLOAT16_SMALLEST = 6e-8
OVERSHOT_SHARE = 0.002
_FIX = (
    "Load the trainable weights with dtype=torch.float32, and use fp16=True or autocast for the arithmetic."
)


@detector(Settings, NanOrigin, Update, at="model, optimizer")
def check(run: RunView) -> Fault | None:
    origin = first_nan_origin(run)
    if origin is None or not is_vanished_epsilon(run, origin):
        return _overshoots(run)
    tensor, epsilon = origin.tensor, run.settings["epsilon"]
    message = lines(
        f"The loss and gradients were finite, and the update made {tensor} NaN or infinite.",
        f"That weight is float16, in which {run.settings.get('optimizer', 'the optimizer')}'s epsilon of "
        f"{epsilon:g} and the square of a small gradient are both 0, so the update divides by zero.",
    )
    evidence = {"tensor": tensor, "epsilon": epsilon}
    return Fault(
        "error", message, _FIX, step_that_spoiled(origin), evidence, rank=origin.rank, setting="dtype"
    )


def _overshoots(run: RunView) -> Fault | None:
    for event in run.events_of(Update):
        movement = event.movement
        if movement and movement.dtype == "float16" and (movement.overshot or 0) >= OVERSHOT_SHARE:
            message = lines(
                "The optimizer updates float16 weights, and keeps its average of squared gradients in float16 too.",
                f"That rounds to 0, so step {event.of_step:,} moved {movement.overshot:.1%} of the weights by more "
                f"than 20 times the learning rate of {event.rate:g}.",
            )
            evidence = {"overshot": movement.overshot}
            return Fault("error", message, _FIX, event.of_step, evidence, rank=event.rank, setting="dtype")
    return None


def step_that_spoiled(origin: NanOrigin) -> int:
    """A bad weight is found either straight after its update, or by the next step's forward pass."""
    return origin.step if origin.seen_at_once else origin.step - 1


def is_vanished_epsilon(run: RunView, origin: NanOrigin) -> bool:
    return (
        origin.stage == "update"
        and origin.dtype == "float16"
        and run.settings.get("epsilon", 1.0) < FLOAT16_SMALLEST
        and step_that_spoiled(origin) >= run.first_step
    )
