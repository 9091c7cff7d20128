"""Holds each detector to what it declares, so that "passed" means that it looked at sound evidence."""

from trainwreck.detectors.base import PLAIN_RUN, Detector, Fault, Needs, NotApplicable, NotChecked
from trainwreck.detectors.wording import sentence
from trainwreck.run.model import RECORD_AGAIN, UNKNOWN_KIND, Run
from trainwreck.run.records.base import Record
from trainwreck.run.records.progress import Begin, Log, Step
from trainwreck.run.samples import DamagedBatch

DAMAGED = "Its evidence in the recording is damaged."
REPORT_IT = "This is a bug in trainwreck, and not in your run. Please report it."
FOLLOW_IT = "Update the weights with a torch.optim optimizer, or report this training loop to us."
UNFOLLOWED = "steps"  # the blind spot of a run that the recorder could not follow
# A curve with a few gaps can still show a fault. With more, the gaps could make one.
BEARABLE_GAPS = 0.01


def apply(detector: Detector, run: Run) -> Fault | None:
    """The detector's fault, or None for a pass. Raises NotChecked or NotApplicable."""
    if (detector.kind == "cause" or detector.needs_recording) and not run.ranks and not run.saved:
        raise NotChecked("It needs a recording: trainwreck watch train.py")
    needs: Needs = (Begin, *detector.needs)
    sources = [source for kind in needs if (source := kind.derived_from)]
    needs += (*sources, *(record for kind in needs if (record := kind.stored_in)))
    damaged = [kind for kind in needs if kind.kind in run.damaged]
    if not all(_has_few_gaps(run, kind) for kind in damaged):
        raise NotChecked(DAMAGED, RECORD_AGAIN)
    parts = [*(part for kind in (*detector.needs, *sources) for part in kind.parts), *detector.parts]
    blind = [part for part in parts if part in run.blind_spots]
    needs_step = Step in detector.needs and bool(run.ranks)
    lack = None
    try:
        if needs_step and not run.last_step:
            raise _no_step(run)
        if fault := detector(run):
            return fault
    except DamagedBatch as error:
        raise NotChecked(DAMAGED, RECORD_AGAIN) from error
    except NotChecked as error:
        # A Trainer that resumes with nothing left to do logs its summary at the checkpoint's step.
        only_logged = not len(run.curve("loss")) and not any(rank.curves for rank in run.ranks)
        lack = _no_step(run) if needs_step and only_logged and type(error) is NotChecked else error
    if damaged or UNKNOWN_KIND in run.damaged:
        raise NotChecked(DAMAGED, RECORD_AGAIN)
    # A known limit that came after the evidence does not spoil it.
    for part in blind:
        if lack or part in run.failed_parts or part == UNFOLLOWED:
            raise blind_spot(run, part)
    if lack:
        raise lack
    return None


def blind_spot(run: Run, part: str) -> NotChecked:
    usual = FOLLOW_IT if part == UNFOLLOWED else PLAIN_RUN
    remedy = REPORT_IT if part in run.failed_parts else run.remedies.get(part, usual)
    return NotChecked(sentence(run.blind_spots[part]), remedy)


def _has_few_gaps(run: Run, kind: type[Record]) -> bool:
    curves = run.curves if kind is Step else run.logged if kind is Log else {}
    return run.damaged[kind.kind] <= BEARABLE_GAPS * max(map(len, curves.values()), default=0)


def _no_step(run: Run) -> NotChecked:
    if all(rank.ending.how == "finished" for rank in run.ranks):
        return NotApplicable("The run took no step.")
    return NotChecked("The run took no step.", "Let it take a step.")
