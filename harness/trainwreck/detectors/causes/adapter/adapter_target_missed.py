"""**What it checks.** Each name in an adapter's `target_modules` is the name of a module. It warns where one is not,
and the model has a matrix of nearly that name with no adapter, as `qkv_proj` is to `q_proj`. Any other name that
matches nothing is a note.

**Why it hurts.** peft raises an error only when no name matches. With a list that was copied from another
architecture, the attention or the experts can go without an adapter, and the model learns less.

**Known false alarms.** One list that is meant for several architectures.

**Fix.** Use the model's own names, or `target_modules="all-linear"`. Fused experts need `target_parameters`.
"""

from difflib import get_close_matches

from trainwreck.detectors.base import Fault, RunView, detector
from trainwreck.detectors.evidence import adapter_event
from trainwreck.detectors.wording import some_of
from trainwreck.run.measurements.weights import Adapter

LIKENESS = 0.84  # q_proj and qkv_proj are this alike, and q_proj and c_proj are not


@detector(Adapter, needs_step=False, at="adapter")
def check(run: RunView) -> Fault | None:
    event = adapter_event(run)
    unmatched, unadapted = event.unmatched_targets, event.unadapted
    if not unmatched:
        return None
    meant = sorted(
        {name for target in unmatched for name in get_close_matches(target, unadapted, 1, LIKENESS)}
    )
    message = f"target_modules lists {some_of(unmatched)}, but the model has no such module."
    if meant:
        message += f"\nIt has {some_of(meant)}, with no adapter."
    fix = 'Use the names that print(model) shows, or target_modules="all-linear".'
    evidence = {"unmatched_targets": unmatched, "unadapted": unadapted}
    return Fault("warning" if meant else "note", message, fix, event.step, evidence, setting="target_modules")
