"""**What it checks.** Every file of a saved model is there and whole: no empty or cut-off file, no missing shard, no
Git LFS pointer, and no JSON file that does not parse.

**Why it hurts.** A full disk, a job that is killed while it saves, or ranks that write the same file leave a folder
that looks complete, and that does not load.

**Known false alarms.** A save that is still going on.

**Fix.** Use an earlier checkpoint, or copy the files again. Save on the main process alone, and wait for it to
finish.
"""

from trainwreck.detectors.base import Fault, NotChecked, RunView, detector, lines
from trainwreck.detectors.saved.evidence import model_of, tensors_of
from trainwreck.run.saved.facts import SavedModel

SHOWN = 4


@detector(SavedModel, family="checkpoint")
def check(run: RunView) -> Fault | None:
    model = model_of(run)
    fix = "Copy the files again, or use an earlier checkpoint. Save on the main process only, with room on the disk."
    if model.broken:
        faults = [f"{file.name} {file.fault}." for file in model.broken]
        more = f"In all, {len(faults):,} files are missing or damaged." if len(faults) > SHOWN else None
        evidence = {"files": [file.name for file in model.broken]}
        return Fault("error", lines(*faults[:SHOWN], more), fix, evidence=evidence)
    if model.may_be_logs_alone:
        raise NotChecked(
            "The folder has a config and logs, and no weights.",
            "If they were not left out of a copy, the save has failed.",
        )
    if not model.tensors and not model.pickled:
        fix = "Save again, with no patch on state_dict. Under FSDP or ZeRO-3, call trainer.save_model() on every rank."
        return Fault("error", "No weight was saved: there is no file of weights, or no tensor in it.", fix)
    tensors_of(run)
    return None
