"""**What it checks.** None of the training libraries has given a warning that is itself the cause of a bad run, where
no other detector measures that fault. The recorder hears warnings even if the script silences them.

**Why it hurts.** Such a warning is shown once, among hundreds of lines, and training goes on.

**Known false alarms.** Columns that are named against their meaning, and images whose values really are all below 1.

**Fix.** Each finding gives its own.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.run.measurements.context import LibraryWarning, WarningsHeard

_CAUSES = {
    "is usually expected at index": (
        "The loss reads the data set's columns by their position, and they are in another order than their names say.",
        "Put the columns in order, with dataset.select_columns(['anchor', 'positive', ...]).",
    ),
    "rescale already rescaled": (
        "The images are divided by 255 twice, so they are nearly black.",
        "Pass do_rescale=False to the image processor, or give it images from 0 to 255.",
    ),
    "changes the base weights of the model": (
        "One adapter has changed the base weights, which the model's other adapters rely on.",
        "Save it as a plain LoRA adapter, with save_pretrained(path_initial_model_for_weight_conversion=...).",
    ),
    "parameter group with duplicate parameters": (
        "The optimizer holds some parameters twice, and updates them twice in each step.",
        "Give it each parameter once.",
    ),
}


@detector(LibraryWarning, WarningsHeard, needs_step=False, at="trainer, loader, optimizer")
def check(run: RunView) -> Fault | None:
    run.require(WarningsHeard, "The libraries' warnings were not kept, as under --no-text.")
    for warning in run.events_of(LibraryWarning):
        for phrase, (cause, fix) in _CAUSES.items():
            if phrase in warning.message:
                message = lines(cause, f"{warning.library} warned: {warning.message}")
                return Fault("warning", message, fix, warning.step, {"library": warning.library})
    return None
