"""# unusable-targets

**What it checks.** The targets are ones that the loss can teach. A binary cross-entropy's lie between 0 and 1. A CTC
target fits into its input's frames. A segmentation loss sees more than one class once `ignore_index` is left out. It
reads the first 8 steps.

**Why it hurts.** A binary target of -1 or 255 makes the loss fall without end. A CTC row with no alignment has an
infinite loss, which `zero_infinity=True` turns into 0, so it teaches nothing. With one class left, the model predicts
it everywhere.

**Known false alarms.** Segmentation masks whose first batches hold only background and ignored pixels.

**Fix.** Recode the targets. For CTC, drop the rows that are too long, or downsample the input less.
"""

from trainwreck.detectors.base import Detector, Fault, NotApplicable
from trainwreck.detectors.evidence import lines
from trainwreck.detectors.wording import counted
from trainwreck.run.events.progress import Step
from trainwreck.run.events.update import LossOperands
from trainwreck.run.model import Run

IMPOSSIBLE_NOTE, IMPOSSIBLE_WARNING = 0.02, 0.2
MIN_STEPS = 8
IGNORED_SHARE = 0.01
ROUNDING = 1e-3


def check(run: Run) -> Fault | None:
    events = [
        event for event in run.events_of(LossOperands) if event.target_range or event.ctc_rows or event.pixels
    ]
    if not events:
        raise NotApplicable("No binary cross-entropy, CTC or segmentation loss was seen.")
    return _out_of_range(events) or _no_alignment(events) or _one_class(events)


def _out_of_range(events: list[LossOperands]) -> Fault | None:
    for event in events:
        low, high = min(event.target_range or [0]), max(event.target_range or [0])
        if low < -ROUNDING or high > 1 + ROUNDING:
            message = f"The binary cross-entropy gets targets from {low:g} to {high:g}, and expects 0 to 1."
            fix = "Recode the targets to 0 and 1, and mask out any that stand for 'unknown'."
            return Fault("error", message, fix, event.step, evidence={"range": [low, high]})
    return None


def _no_alignment(events: list[LossOperands]) -> Fault | None:
    rows, impossible = sum(event.ctc_rows for event in events), sum(event.ctc_impossible for event in events)
    if not impossible or impossible < IMPOSSIBLE_NOTE * rows:
        return None
    message = lines(
        f"{impossible:,} of the first {counted(rows, 'row')} have more labels than fit into their input's frames.",
        "CTC has no alignment for them: their loss is infinite, or 0 with zero_infinity=True.",
    )
    return Fault(
        "note"
        if impossible < max(IMPOSSIBLE_WARNING * rows, 4)
        else "warning"
        if impossible < rows
        else "error",
        message,
        "Drop those rows, or downsample the input less. Check that input_lengths counts the model's output frames.",
        next(event.step for event in events if event.ctc_impossible),
        evidence={"share": impossible / rows},
    )


def _one_class(events: list[LossOperands]) -> Fault | None:
    events = [event for event in events if event.pixels]
    classes = {one for event in events for one in event.pixel_classes}
    if len({event.step for event in events}) < MIN_STEPS or len(classes) != 1:
        return None
    share = sum(event.ignored_pixels for event in events) / sum(event.pixels for event in events)
    if share < IGNORED_SHARE:
        return None
    message = lines(
        f"Every target that the loss counts is class {min(classes)}, so the model learns to predict it everywhere.",
        f"The other {share:.0%} of the pixels have the value {events[0].ignore_index}, the loss's ignore_index.",
    )
    fix = "Recode the masks to class numbers from 0, and do not reduce away the background of a binary task."
    return Fault("error", message, fix, events[0].step, evidence={"ignored": share}, setting="ignore_index")


DETECTOR = Detector(
    "unusable-targets",
    check,
    __doc__,
    family="labels",
    needs=(Step, LossOperands),
    at="loss, trainer, forward",
)
