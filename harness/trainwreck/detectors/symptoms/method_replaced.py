"""**What it checks.** The methods of the model, the optimizer and the trainer, and the functions in their files, are
still the libraries' own. A replacement is usually meant, so it gets a note. Where another finding can come from such a
method, that finding names it and points at its line.

**Why it hurts.** A patch is written for one release. After an upgrade it may drop a new argument, or do again what the
library now does itself, with no error.

**Known false alarms.** It raises no alarm. Subclasses and hooks are not replacements.

**Fix.** If the run goes wrong, try it once without the patch.
"""

from trainwreck.detectors.base import Fault, NotChecked, RunView, detector
from trainwreck.detectors.context import replaced_at
from trainwreck.detectors.wording import some_of
from trainwreck.run.measurements.agreement import ReplacedMethods


@detector(ReplacedMethods, needs_recording=True)
def check(run: RunView) -> Fault | None:
    if not (events := run.events_of(ReplacedMethods)):
        raise NotChecked("It needs a step, recorded by this release or a later one.", "Record the run again.")
    if not (found := events[0].found):
        return None
    names = [one.name for one in found]
    authors = " and ".join(dict.fromkeys(one.by or "your own code" for one in found))
    return Fault(
        "note",
        f"These are no longer the libraries' own, and were replaced by {authors}: {some_of(names)}.",
        "If the run goes wrong, try it once without these patches.",
        events[0].step,
        {"names": names},
        location=next(filter(None, map(replaced_at, found)), None),
    )
