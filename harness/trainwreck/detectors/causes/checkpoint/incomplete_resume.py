"""**What it checks.** A run that goes on from a checkpoint has its step, its optimizer's state and its schedule too.
`weights-not-loaded` checks that it has its weights.

- A Trainer starts at step 1 with the weights of an unfinished checkpoint that had the same `max_steps` or epoch length.
- A Trainer resumes at a later step, and its optimizer's state is empty.
- A plain loop takes the weights from a file that also holds an optimizer, and steps with an empty one at the same rate.
- A plain loop restores the optimizer but not its scheduler, and the learning rate breaks off.
- A plain loop restores the optimizer, then steps its scheduler up to where it was, which decays the rate a second time.

**Why it hurts.** The warm-up and the data start again, the schedule ends in the wrong place, and Adam's first steps
are as large as those of a new run.

**Known false alarms.** A new stage that starts from such a checkpoint on purpose, with the old settings. With other
settings it is only a note. A plain loop that saved nothing but weights cannot be told from a new run.

**Fix.** Call `trainer.train(resume_from_checkpoint=...)`, on a checkpoint saved without `save_only_model`. In a plain
loop, save and load the optimizer's and the scheduler's `state_dict`.
"""

import math

from trainwreck.detectors.base import Fault, RunView, Severity, detector, gravest
from trainwreck.run.measurements.weights import Start
from trainwreck.run.records.settings import Settings

RATE_BREAK = 0.25  # of the restored rate, within two steps

_Finding = tuple[Severity, str, str]


@detector(Settings, Start, at="load, model, optimizer")
def check(run: RunView) -> Fault | None:
    found = run.first(Start, "No optimizer was seen to step.")
    rules = (_restarted, _without_optimizer, _without_schedule, _decayed_twice)
    findings = filter(None, (rule(run, found) for rule in rules))
    return gravest(Fault(*finding, found.step, found.measurements()) for finding in findings)


def _restarted(run: RunView, found: Start) -> _Finding | None:
    saved = found.checkpoint
    if not saved or found.step > 1 or saved.step >= saved.max_steps or found.optimizer_state == "restored":
        return None
    same_plan = saved.max_steps == run.settings.get("max_steps") or saved.same_epoch_length
    message = (
        f"The weights come from a checkpoint at step {saved.step:,} of {saved.max_steps:,}, "
        "but this run starts again at step 1.\n"
        "The optimizer is new, and the schedule and the data start from their beginning."
    )
    fix = (
        "To go on with that run, call trainer.train(resume_from_checkpoint=...) with the checkpoint's folder."
    )
    return "warning" if same_plan else "note", message, fix


def _without_optimizer(run: RunView, found: Start) -> _Finding | None:
    if found.optimizer_state != "empty":
        return None
    if found.step > 1:
        message = (
            f"The run resumes at step {found.step:,} with an empty optimizer.\n"
            "Where a checkpoint lacks optimizer.pt or scheduler.pt, Trainer restores neither and says nothing."
        )
        return "warning", message, "Save with save_only_model=False, and keep every file of the checkpoint."
    if found.saved_peak_rate is None:
        return None
    message = (
        "The weights come from a file that also holds an optimizer's state, but this optimizer starts empty."
    )
    fix = "To go on with that run, call load_state_dict on the optimizer and on its scheduler too."
    same_rate = math.isclose(found.saved_peak_rate, found.peak_rate, rel_tol=1e-6)
    return "warning" if same_rate else "note", message, fix


def _without_schedule(run: RunView, found: Start) -> _Finding | None:
    restored = found.restored_rate
    if not restored or found.scheduler_step != 0:
        return None
    for rate in map(run.curve("learning_rate").at, (found.step, found.step + 1)):
        if _breaks_off(rate, restored):
            message = (
                "The optimizer's state was restored, but its scheduler starts again from step 0.\n"
                f"The learning rate was {restored:.3g} in the checkpoint, and is now {rate:.3g}."
            )
            return "warning", message, "Save scheduler.state_dict() with the optimizer's, and load both."
    return None


def _decayed_twice(run: RunView, found: Start) -> _Finding | None:
    restored, rate = found.restored_rate, run.curve("learning_rate").at(found.step)
    if found.replayed_steps < 2 or not restored or not _breaks_off(rate, restored):
        return None
    message = (
        f"The learning rate was {restored:.3g} in the checkpoint, and training goes on at {rate:.3g}.\n"
        f"The scheduler was stepped {found.replayed_steps:,} times after the optimizer's state was loaded, "
        "and changed a rate that already held those steps."
    )
    return "warning", message, "Load the scheduler's state_dict, and do not step it to catch up."


def _breaks_off(rate: float | None, restored: float) -> bool:
    return rate is not None and abs(rate - restored) > RATE_BREAK * restored
