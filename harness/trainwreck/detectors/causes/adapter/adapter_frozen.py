"""**What it checks.** A model that is trained with a peft adapter can change that adapter: some of its weights require
a gradient, and it is not merged into the base weights.

**Why it hurts.** `PeftModel.from_pretrained` loads for inference, and `prepare_model_for_kbit_training` freezes all
that exists when it is called. With gradient checkpointing there is no error: the run takes every step and changes
nothing.

**Known false alarms.** Training only the `modules_to_save` on a frozen adapter, on purpose. Where other weights train
beside a frozen adapter, the finding is only a note.

**Fix.** Load with `is_trainable=True`. Call `prepare_model_for_kbit_training` before the adapter is added.
"""

from trainwreck.detectors.base import Fault, NotChecked, RunView, Severity, detector
from trainwreck.detectors.evidence import adapter_event
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.weights import Adapter
from trainwreck.run.records.progress import End


@detector(Adapter, End, needs_step=False, at="load, adapter, model")
def check(run: RunView) -> Fault | None:
    found = adapter_event(run)
    if found.to_update is None and not any(rank.ending.how == "exception" for rank in run.ranks):
        raise NotChecked("The run took no step.", "Let it take a step.")
    if found.trainable:
        if not found.merged:
            return None
        message = "The adapter is merged into the base weights while it is trained, so its own weights are not used."
        return Fault(
            "error", message, "Call unmerge_adapter() before training.", found.step, found.measurements()
        )

    message = f"The adapter cannot learn: none of its {counted(found.weights, 'tensor')} requires a gradient."
    severity: Severity
    if not found.other_trainable and not found.to_update:
        severity, message = "error", f"{message}\nNor does any other weight, so no step changes the model."
    elif found.other_trainable and found.other_trainable == found.trainable_heads:
        severity, message = "warning", f"{message}\nOnly its modules_to_save are trained."
    else:
        severity, message = "note", f"{message}\nOther weights are trained, so that may be meant."
    if found.inference_mode:
        fix = "Pass is_trainable=True to PeftModel.from_pretrained, or inference_mode=False to a new adapter's config."
    else:
        fix = "Freeze the base, or call prepare_model_for_kbit_training, before the adapter is added and not after."
    return Fault(
        severity,
        message,
        fix,
        found.step,
        found.measurements(),
        setting="is_trainable" if found.inference_mode else None,
    )
