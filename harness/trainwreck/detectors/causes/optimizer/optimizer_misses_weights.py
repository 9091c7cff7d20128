"""**What it checks.** Every weight that gets a gradient is held by an optimizer that steps. It knows all the
optimizers of a loop, and passes over weights that move in another way, by hand or through master copies.

**Why it hurts.** An optimizer keeps the tensors that it was given. Sharding, adding an adapter, replacing a head and
`load_state_dict(assign=True)` all make new ones. The backward pass fills their gradients, the optimizer steps over
the old ones, and nothing raises an error.

**Known false alarms.** A small part of the model that is left out of the optimizer on purpose, but still has
`requires_grad=True`. An optimizer that holds only a small part, such as the head, is taken as meant and gets a note.
It is not checked under DeepSpeed.

**Fix.** Build the optimizer last, from the model as it will be trained. Freeze what should not train with
`requires_grad_(False)`, and give weights that are unfrozen later to `optimizer.add_param_group`.
"""

from dataclasses import asdict
from itertools import takewhile

from trainwreck.detectors.base import TWO_STEPS, Fault, NotChecked, RunView, Severity, detector, lines
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.update import Update
from trainwreck.run.records.settings import Settings

# An optimizer that leaves out more, and holds nothing stale, was given its weights by choice.
CHOSEN_SHARE = 0.5
COPIED_SHARE = 0.5


@detector(Settings, Update, at="optimizer", sure="once-it-lasts")
def check(run: RunView) -> Fault | None:
    looks = run.on_first_rank(Update)
    if not looks:
        raise NotChecked("It needs two steps, and a gradient that is finite and not zero.", TWO_STEPS)
    # Only what lasts counts: a second optimizer may take its first step late.
    lasting = list(takewhile(_leaves_weights_still, reversed(looks)))
    if not lasting:
        return None
    seen = lasting[0]
    outside, fed = seen.outside, seen.fed
    share = outside.values / max(fed.values, 1)
    severity: Severity = "warning"
    if outside.tensors == fed.tensors:
        severity = "error"
    elif share >= CHOSEN_SHARE and not seen.foreign:
        severity = "note"

    why = None
    fix = "Add them to the optimizer, or freeze them with requires_grad_(False) if they should not train."
    if seen.foreign:
        why = f"It holds {counted(seen.foreign, 'tensor')} that the trained model does not have."
        change = "fully_shard or the FSDP wrapper" if seen.sharded else "the last change to the model"
        fix = f"Build the optimizer after {change}, from the parameters of the model that is called."
    elif seen.frozen and severity == "error":
        why = f"It holds {counted(seen.frozen, 'frozen tensor')} instead."
        change = (
            "get_peft_model" if run.settings.get("adapter") else "the trainable weights are added or unfrozen"
        )
        fix = f"Build the optimizer after {change}."
    message = lines(
        f"The optimizer does not hold {outside.tensors:,} of the {counted(fed.tensors, 'tensor')} that get a "
        f"gradient ({share:.0%} of the values), so they never move: {', '.join(outside.names[:3])}"
        + (" and others." if outside.tensors > 3 else "."),
        why,
    )
    evidence = {"share": share, **asdict(outside), "foreign": seen.foreign, "frozen": seen.frozen}
    return Fault(severity, message, fix, lasting[-1].of_step, evidence)


def _leaves_weights_still(update: Update) -> bool:
    """A loop can update weights by hand, or through master copies to which it hands the gradients."""
    through_copies = update.copied_values > COPIED_SHARE * update.outside.values
    return update.outside.tensors > 0 and not update.outside_moved and not through_copies
