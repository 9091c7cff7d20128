"""**What it checks.** At the first step, that the base checkpoint and the adapter's file will together hold the whole
model. Two kinds of weight are in neither: those that `from_pretrained` drew at random because the checkpoint lacks
them, and those that are trained outside the adapter and its `modules_to_save`.

**Why it hurts.** The model scores well until the process ends. When it is loaded again, it has a new random head, or
has lost a part of its training.

**Known false alarms.** A script that saves those weights by itself, with `torch.save` or `save_embedding_layers`. One
that merges the adapter and saves the whole model is cleared when it does so, which `trainwreck check` does not wait
for. A new head is not known for a model that was loaded before `trainwreck.watch` was called.

**Fix.** Give `LoraConfig` the `task_type`, and list every other new or trained layer in `modules_to_save`.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.evidence import adapter_event
from trainwreck.detectors.wording import some_of
from trainwreck.run.measurements.weights import Adapter, Merge, Save


@detector(Adapter, Merge, Save, needs_step=False, at="adapter", sure="at-the-end")
def check(run: RunView) -> Fault | None:
    event = adapter_event(run)
    fresh, trained = event.fresh_unsaved, event.trained_unsaved
    if not fresh and not trained:
        return None
    merged = any(merge.unloaded_trained for merge in run.events_of(Merge))
    if merged and not any(save.adapter for save in run.events_of(Save)):
        return None
    message = lines(
        "The saved adapter will not restore this model.",
        f"{some_of(fresh)} was not in the checkpoint, and is newly initialized at every load."
        if fresh
        else None,
        f"Training changes {some_of(trained)}, outside the adapter." if trained else None,
        "peft saves only the adapter's own weights and its modules_to_save.",
    )
    # `modules_to_save` matches the end of a name, and a bare `dense` would match too much.
    names = list(dict.fromkeys([*fresh, *(name.rpartition(".")[2] for name in trained)]))
    fix = f"Add modules_to_save={names} to the adapter's config."
    if fresh:
        fix += ' For the usual heads, task_type="SEQ_CLS" or "TOKEN_CLS" does that.'
    evidence = {"fresh_unsaved": fresh, "trained_unsaved": trained}
    return Fault("warning", message, fix, event.step, evidence, setting="modules_to_save")
