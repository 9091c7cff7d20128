"""**What it checks.** An adapter layer is called whenever the module that holds it is.

**Why it hurts.** Some modules read a child's `weight` and never call the child, as `nn.MultiheadAttention` does with
`out_proj`, and a fused loss with `lm_head`. An adapter there gets no gradient and changes nothing, while the other
adapters train and the loss falls.

**Known false alarms.** A layer that its holder calls only for some inputs, and for none in the first two steps.

**Fix.** Put the holder itself into `target_modules` where peft supports it, or use `target_parameters`.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.wording import counted, some_of
from trainwreck.run.measurements.model import AdapterCalls


@detector(AdapterCalls, at="adapter")
def check(run: RunView) -> Fault | None:
    event = run.first(AdapterCalls, "No adapter layers were followed in training.")
    if not event.bypassed:
        return None
    message = lines(
        f"Of {counted(event.layers, 'adapter layer')}, {event.bypassed:,} never train: {some_of(event.names, 2)}.",
        f"{event.holder} runs without calling them.",
    )
    fix = f"Target the {event.holder} module itself, or name the weight in target_parameters."
    return Fault("warning", message, fix, event.step - 1, event.measurements(), setting="target_modules")
