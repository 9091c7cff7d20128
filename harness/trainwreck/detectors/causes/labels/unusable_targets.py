"""**What it checks.** The targets are ones that the loss can teach. In the first 8 steps, a binary cross-entropy's lie
between 0 and 1, and a CTC target fits into its input's frames and never holds the blank. A classifier of samples,
tokens or pixels sees more than one class, once `ignore_index` is left out. The target of a masked token is not
the mask token.

**Why it hurts.** A binary target of -1 or 255 makes the loss fall without end. A CTC row with no alignment has an
infinite loss, which `zero_infinity=True` turns into 0, so it teaches nothing. A letter that is also the blank can never
be written. With one class, the model predicts it everywhere, and its loss looks perfect.

**Known false alarms.** Segmentation masks whose first batches hold only background and ignored pixels. A class so rare
that 10,000 labels in a row lack it.

**Fix.** Recode the targets. For CTC, pass the right `blank`, and drop the rows that are too long for their input.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, Severity, detector, lines
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.data import Labels
from trainwreck.run.measurements.targets import TargetClasses
from trainwreck.run.measurements.update import LossOperands
from trainwreck.run.records.progress import End
from trainwreck.run.records.settings import Settings

IMPOSSIBLE_NOTE, IMPOSSIBLE_WARNING = 0.02, 0.2
BLANKS_IN_A_ROW = 0.05
MIN_STEPS, MANY_STEPS = 8, 64
MIN_LABELS, MANY_LABELS = 200, 10_000
IGNORED_SHARE = 0.01
ROUNDING = 1e-3
MIN_MASKED, NEARLY_ALL = 8, 0.9


@detector(Settings, End, LossOperands, TargetClasses, Labels, at="loss, trainer, forward")
def check(run: RunView) -> Fault | None:
    events = [event for event in run.events_of(LossOperands) if event.target_range or event.ctc_rows]
    masked = [event for event in run.events_of(Labels) if event.masked_inputs]
    if not events and not run.events_of(TargetClasses) and not masked:
        raise NotApplicable("No cross-entropy over classes, and no CTC loss, was seen.")
    in_the_loss = _out_of_range(events) or _blank_is_a_label(events) or _no_alignment(events)
    return in_the_loss or _mask_is_the_target(masked) or _one_class(run)


def _mask_is_the_target(events: list[Labels]) -> Fault | None:
    masked, repeated = sum(one.masked_inputs for one in events), sum(one.mask_targets for one in events)
    if repeated < max(MIN_MASKED, NEARLY_ALL * masked):
        return None
    message = lines(
        f"The label of {repeated:,} of {counted(masked, 'masked token')} is the mask token itself.",
        "The model learns to answer the mask with the mask.",
    )
    fix = "Copy the labels before you mask the inputs: labels = input_ids.clone()."
    return Fault("error", message, fix, events[0].step, {"mask_targets": repeated}, setting="labels")


def _blank_is_a_label(events: list[LossOperands]) -> Fault | None:
    if not (found := [event for event in events if event.ctc_blank_targets]):
        return None
    blank, count = found[0].ctc_blank, sum(event.ctc_blank_targets for event in found)
    message = lines(
        f"The CTC loss takes id {blank} for its blank, but {count:,} of the first labels are id {blank} too.",
        "That symbol can never be written, and the id that you decode as the blank is never trained.",
    )
    fix = (
        "Pass the vocabulary's blank as CTCLoss(blank=...), which is 0 by default. In transformers, "
        "pad labels with -100."
    )
    # A stray label, such as an unknown character that shares the id, does little harm.
    is_common = count >= BLANKS_IN_A_ROW * sum(event.ctc_rows for event in events)
    return Fault(
        "error" if is_common else "note", message, fix, found[0].step, {"blank": blank}, setting="blank"
    )


def _out_of_range(events: list[LossOperands]) -> Fault | None:
    for event in events:
        low, high = min(event.target_range or [0]), max(event.target_range or [0])
        if low < -ROUNDING or high > 1 + ROUNDING:
            message = f"The binary cross-entropy gets targets from {low:g} to {high:g}, and expects 0 to 1."
            fix = "Recode the targets to 0 and 1, and mask out any that stand for 'unknown'."
            return Fault("error", message, fix, event.step, {"range": [low, high]})
    return None


def _no_alignment(events: list[LossOperands]) -> Fault | None:
    rows, impossible = sum(event.ctc_rows for event in events), sum(event.ctc_impossible for event in events)
    if not impossible or impossible < IMPOSSIBLE_NOTE * rows:
        return None
    message = lines(
        f"{impossible:,} of the first {counted(rows, 'row')} have more labels than fit into their input's frames.",
        "CTC has no alignment for them: their loss is infinite, or 0 with zero_infinity=True.",
    )
    fix = "Drop those rows, or downsample the input less. Check that input_lengths counts the model's output frames."
    step = next(event.step for event in events if event.ctc_impossible)
    severity: Severity = "warning" if impossible < rows else "error"
    is_rare = impossible < max(IMPOSSIBLE_WARNING * rows, 4)
    return Fault("note" if is_rare else severity, message, fix, step, {"share": impossible / rows})


def _one_class(run: RunView) -> Fault | None:
    seen = list({event.rank: event for event in run.events_of(TargetClasses)}.values())
    classes = {one for event in seen for one in event.classes}
    if len(classes) != 1 or seen[0].steps < MIN_STEPS or run.settings.get("adversarial"):
        return None
    first, step = seen[0], run.first_step
    targets, ignored = sum(event.targets for event in seen), sum(event.ignored for event in seen)
    every = f"Every target that the loss counts is class {min(classes)}, so the model learns to predict it everywhere."
    if first.pixels and ignored >= IGNORED_SHARE * targets:
        share = ignored / targets
        message = f"The other {share:.0%} of the pixels have the value {first.ignore_index}, the loss's ignore_index."
        fix = "Recode the masks to class numbers from 0, and do not reduce away the background of a binary task."
        return Fault("error", lines(every, message), fix, step, {"ignored": share}, setting="ignore_index")
    labels = targets - ignored
    if labels < MIN_LABELS:
        return None
    is_sure = run.finished or (first.steps >= MANY_STEPS and labels >= MANY_LABELS)
    fix = (
        "Check how the masks are read. ToTensor() divides them by 255, and long() then rounds them down to 0."
        if first.pixels
        else "Count the classes in the data set, and check how its labels are read and mapped to ids. Shuffle it."
    )
    message = lines(every, f"That is {counted(labels, 'label')} in {counted(first.steps, 'step')}.")
    return Fault("warning" if is_sure else "note", message, fix, step, {"labels": labels})
