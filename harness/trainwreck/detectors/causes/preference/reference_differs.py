"""**What it checks.** At DPO's first step the policy is still its reference, so both give a reply the same
log-probability and the rewards are 0. It needs trl's `DPOTrainer`, and a run that was not resumed.

**Why it hurts.** DPO holds the policy near its reference. If that is the base model and the policy is a fine-tuned
one, the run pulls against the fine-tuning. It happens where the reference is made by switching off an adapter that
also holds the supervised training.

**Known false alarms.** A reference that is another model on purpose, as in a second round that keeps the first
round's. With `disable_dropout=False` noise can explain the rewards, and the finding is a note.

**Fix.** Leave `ref_model` out, or load it from the checkpoint that the policy starts from. Merge a supervised adapter
into the model before adding the one for DPO.
"""

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, Severity, detector, lines
from trainwreck.run.measurements.update import PreferenceFigures
from trainwreck.run.records.settings import Settings

MIN_GAP = 2.0  # in nats for a whole reply: beyond what half precision adds up to


@detector(Settings, PreferenceFigures, at="trainer")
def check(run: RunView) -> Fault | None:
    beta = run.settings.get("beta")
    if run.settings.get("objective") != "dpo" or not beta or run.settings.get("first_step") != 1:
        raise NotApplicable("It needs a DPOTrainer run from its first step, with a positive beta.")
    first = next((event for event in run.events_of(PreferenceFigures) if event.step == 1), None)
    if first is not None and first.reference_free:
        raise NotApplicable("The trainer has no reference.")
    if first is None or first.chosen_reward is None:
        raise NotChecked(
            "The trainer gave no rewards against a reference at the first step.",
            "Upgrade trl to a version that logs rewards/chosen.",
        )
    gap = max(abs(first.chosen_reward), abs(first.rejected_reward or 0)) / beta
    if not gap >= MIN_GAP:
        return None
    message = lines(
        f"Before any update, the policy and the reference differ by {gap:.3g} in a reply's log-probability.",
        "So the reference is not the model that training starts from, and DPO pulls the policy towards it.",
    )
    fix = "Load ref_model from the policy's own checkpoint, and merge a supervised adapter before DPO."
    severity: Severity = "note" if first.disable_dropout is False else "warning"
    return Fault(severity, message, fix, 1, {"gap": gap}, setting="ref_model")
