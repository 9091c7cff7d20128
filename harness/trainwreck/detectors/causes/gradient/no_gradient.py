"""**What it checks.** The backward pass reaches the trainable weights that the forward pass used, and the gradient is
not exactly zero at every step, in the whole model or in its first layer and most others. Weights whose module never
runs, such as idle experts or a vision tower on text, are passed over.

**Why it hurts.** As long as one trainable weight is reached, torch raises no error, and the loss falls a little.
A reentrant checkpoint whose inputs need no gradient, as behind frozen embeddings, cuts off every adapter inside it.
`detach()`, `.data` and a trip through numpy do the same to all that comes before them. `round()`, `sign()` and
weights that all start at zero leave the graph whole, and pass a gradient of zero.

**Known false alarms.** A large part of the model that is detached on purpose, but still has `requires_grad=True`.
A part that runs under `torch.no_grad()` gets a note, unless it is an adapter or the loss does not fall. A part of under
a quarter of the trainable values, such as an unused pooler, is reported only if a checkpoint cut it off. Compiled and
sharded models are checked only where every weight is reached.

**Fix.** Checkpoint with `use_reentrant=False`, or call `model.enable_input_require_grads()`. Freeze what should not
train with `requires_grad_(False)`.
"""

from dataclasses import asdict

import numpy as np

from trainwreck.detectors.base import TWO_STEPS, Fault, NotChecked, RunView, Severity, detector, lines
from trainwreck.detectors.causes.preference.dpo_no_signal import is_at_ln2
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.update import GradientReach, PreferenceFigures, Tally, Update
from trainwreck.run.records.progress import Layers
from trainwreck.run.records.settings import Settings

LARGE_SHARE = 0.25
MIN_ZERO_STEPS = 4
# Layers behind ones that start at zero get their first gradient a few steps late.
MIN_ZERO_STEPS_OF_A_LAYER = 8

_WHY_AND_FIX = {
    "checkpoint": (
        "They run inside a reentrant checkpoint, none of whose inputs requires a gradient.",
        "Checkpoint with use_reentrant=False, or call model.enable_input_require_grads().",
    ),
    "detached": (
        "They run, but the graph from them to the loss is cut, or their output is not used.",
        "Remove the detach(), .data or new tensor after them, or freeze them with requires_grad_(False).",
    ),
    "no_grad": (
        "They run under torch.no_grad().",
        "Take them out of no_grad(), or freeze them with requires_grad_(False).",
    ),
}


@detector(
    Settings,
    Layers,
    GradientReach,
    PreferenceFigures,
    Update,
    parts=("gradients",),
    at="forward",
    follows=("loss", "labels"),
    warned="None of the inputs have requires_grad",
    replaced="forward",
)
def check(run: RunView) -> Fault | None:
    if fault := _always_zero(run):
        return fault
    events = run.events_of(GradientReach)
    if not events:
        raise NotChecked("It needs two steps.", TWO_STEPS)
    seen = events[0]
    reached_later = any(update.fed.tensors >= seen.trainable.tensors for update in run.events_of(Update))
    for how, (why, fix) in () if reached_later else _WHY_AND_FIX.items():
        if (cut := getattr(seen, how)) is None:
            continue
        share = cut.values / max(seen.trainable.values, 1)
        if severity := _severity(how, cut, share):
            message = lines(
                f"{cut.tensors:,} of {counted(seen.trainable.tensors, 'trainable tensor')} "
                f"({share:.0%} of the values) get no gradient. The first is {cut.names[0]}.",
                why,
            )
            evidence = {"reason": how, "share": share, **asdict(cut)}
            return Fault(
                severity,
                message,
                fix,
                run.first_step,
                evidence,
                setting="use_reentrant" if how == "checkpoint" else None,
            )
    return _zero_in_most_layers(run)


def _zero_in_most_layers(run: RunView) -> Fault | None:
    events = run.events_of(Layers)
    rates = run.curve("learning_rate").values
    if len({event.step for event in events}) < MIN_ZERO_STEPS_OF_A_LAYER or (len(rates) and not rates.any()):
        return None
    layers = list(events[-1].norms)
    reached = {layer for event in events for layer, norm in event.norms.items() if norm != 0}
    zero = [layer for layer in layers if layer not in reached]
    # A later branch may wait for its term of the loss. A bare parameter is listed before the first layer.
    first = next((layer for layer in layers if layer not in events[-1].largest), None)
    if not reached or 2 * len(zero) <= len(layers) or first not in zero:
        return None
    message = lines(
        f"The gradient of {len(zero):,} of {counted(len(layers), 'layer')} has been exactly zero at every step. "
        f"The first is {zero[0]}.",
        "The backward pass reaches them, so something between them and the loss cancels it.",
    )
    fix = (
        "Look for weights that all start at zero, round() or sign(), a factor of 0, "
        "or log_prob() of an rsample() in place of a sample()."
    )
    # A vision tower is given a dummy image with a factor of 0, so that DDP finds it used.
    severity: Severity = "note" if "attention" in run.settings else "warning"
    evidence = {"reason": "zero-layers", "layers": len(layers), "zero_layers": len(zero)}
    return Fault(severity, message, fix, events[0].step, evidence)


def _severity(how: str, weights: Tally, share: float) -> Severity | None:
    if how == "checkpoint":
        return "error"
    if share < LARGE_SHARE:
        return None
    return "warning" if how == "detached" or all("lora_" in name for name in weights.names) else "note"


def _always_zero(run: RunView) -> Fault | None:
    norms = run.curve("grad_norm")
    if len(norms) < MIN_ZERO_STEPS or np.any(norms.values != 0):
        return None
    # These have causes of their own.
    unsupervised = any(np.any(rank.samples["supervised"] == 0) for rank in run.ranks)
    if unsupervised or run.events_of(PreferenceFigures) or is_at_ln2(run):
        return None
    return Fault(
        "error",
        f"The gradient is exactly zero at each of the run's {counted(len(norms), 'step')}.",
        "Look for a factor of 0 in the loss: a weight, a mask, or advantages from rewards that are all equal.",
        int(norms.steps[0]),
        {"reason": "zero", "steps": len(norms)},
    )
