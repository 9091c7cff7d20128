"""**What it checks.** A Trainer that resumes has steps left to take.

**Why it hurts.** With `resume_from_checkpoint`, a checkpoint that an earlier run left in `output_dir` replaces the
model's weights. If that run had finished, `train()` returns at once, and the new data or settings are never trained
on.

**Known false alarms.** A finished job that a scheduler starts again.

**Fix.** Give each run its own `output_dir`. To train a finished run further, raise `num_train_epochs` or `max_steps`.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.run.records.settings import Settings


@detector(Settings, needs_step=False, at="arguments, trainer")
def check(run: RunView) -> Fault | None:
    done, planned = run.first_step - 1, run.settings.get("max_steps")
    if not done or not planned:
        raise NotApplicable("No Trainer resumed from a checkpoint.")
    if done < planned:  # Trainer may still take one step before it notices
        return None
    message = lines(
        f"The run resumed from a checkpoint at step {done:,}, and was to end at step {planned:,}, "
        "so it had nothing left to do.",
        "The model now has that checkpoint's weights.",
    )
    fix = "Give this run its own output_dir. To train that checkpoint further, raise num_train_epochs or max_steps."
    return Fault("warning", message, fix, done, {"done": done, "planned": planned}, setting="output_dir")
