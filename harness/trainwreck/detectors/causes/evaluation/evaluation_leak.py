"""**What it checks.** The rows of an evaluation were not trained on. Each rank remembers a hash of its first 100,000
training rows, and looks for them in the first batches of an evaluation. A run passes if any of its evaluations is on
unseen rows, unless most of the trained rows in another are ones that training repeats. It also reports a
cross-validation, of three folds or more, that keeps its weights from one fold to the next.

**Why it hurts.** Rows that are repeated, oversampled or duplicated before the split end up on both sides. The
evaluation then measures memory, and picks the checkpoint that has overfitted most.

**Known false alarms.** Texts with few different words may coincide by chance, and an evaluation wholly on training
rows is usually meant. Both get only a note. With several ranks, or past 100,000 rows, the share is a lower bound. It
is not checked where that could hide a leak, or where sharded weights are trained more than once.

**Fix.** Split first, and then oversample or augment the training part. Remove duplicates before splitting. Build
a new model and optimizer for each fold.
"""

from collections import defaultdict

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.causes.evaluation.evaluations import EVALUATION_EVIDENCE, evaluations
from trainwreck.detectors.evidence import summed
from trainwreck.run.measurements.evaluation import Evaluation

MIN_ROWS = 16
LEAK_SHARE, WHOLE_SHARE = 0.1, 0.97
# A test set may have been held out beside the fold.
TURNED_SHARE, CARRIED_SHARE = 0.25, 0.9
# Natural text of n tokens has more than n ** 0.75 different ones. Text from templates has fewer.
NATURAL_GROWTH, MIN_DISTINCT = 0.75, 100
_SMALL_RUN = (
    "Run it on one device, with under 100,000 training rows, and with the samples on the batch's first axis."
)


@detector(*EVALUATION_EVIDENCE, at="evaluation", sure="at-the-end")
def check(run: RunView) -> Fault | None:
    events = evaluations(run)
    fault = _kept_across_folds(events) or _shared_rows(events, run.settings["world_size"])
    if fault is None and any(event.folds_unseen for event in events):
        raise NotChecked(
            "The model was trained more than once, and what it learned earlier could not be followed.",
            _SMALL_RUN,
        )
    return fault


def _kept_across_folds(events: list[Evaluation]) -> Fault | None:
    by_evaluation = defaultdict(list)
    for event in events:
        rotation = event.rotation
        if rotation and rotation.since_trained >= max(TURNED_SHARE * rotation.held_out, MIN_ROWS):
            by_evaluation[event.step, event.source].append((event.rows, rotation.carried_rows))
    for (step, _), calls in by_evaluation.items():
        rows, carried = map(sum, zip(*calls, strict=True))
        if carried >= max(CARRIED_SHARE * rows, MIN_ROWS):
            message = lines(
                "The model keeps its weights from one fold of the cross-validation to the next.",
                f"It learned {carried:,} of the {rows:,} evaluation rows checked in an earlier fold, "
                "so its scores are too good.",
            )
            fix = "Build a new model and optimizer inside the loop over the folds."
            return Fault("warning", message, fix, step, {"share": carried / rows})
    return None


def _shared_rows(events: list[Evaluation], ranks: int) -> Fault | None:
    events = [event for event in events if event.source and not event.as_large_as_training]
    # Each source's latest evaluation, when the most rows have been trained on.
    latest = {event.source: event.step for event in events}
    sources = [[one for one in events if (one.source, one.step) == key] for key in latest.items()]
    counted_rows = [calls for calls in sources if summed(calls).rows >= MIN_ROWS]
    if not counted_rows:
        raise NotApplicable(
            f"No evaluation on {MIN_ROWS} rows or more, apart from the training set, was seen."
        )
    oversampled = next(filter(_is_split_after_oversampling, counted_rows), None)
    calls = oversampled or min(counted_rows, key=_share)
    share, rows = _share(calls), summed(calls).rows
    if share < LEAK_SHARE:
        # Each rank knows only its own rows.
        known = min(call.remembered for call in calls) / ranks
        if share >= LEAK_SHARE * known or rows * known < MIN_ROWS:
            raise NotChecked(
                f"Each evaluation row was looked for among only {known:.0%} of the training rows.", _SMALL_RUN
            )
        return None
    may_coincide = all(call.tokens and not _is_natural_text(call) for call in calls)
    message = lines(
        f"{share:.0%} of the {rows:,} evaluation rows checked were trained on, so its scores are too good.",
        "Most of those are rows that the training data repeats." if oversampled else None,
    )
    return Fault(
        "note" if may_coincide or share >= WHOLE_SHARE else "warning",
        message,
        "Split the data before you oversample or repeat it, and remove duplicates first.",
        calls[0].step,
        {"share": share},
    )


def _is_split_after_oversampling(calls: list[Evaluation]) -> bool:
    """Scoring all the data also mixes trained rows with unseen ones, but does not favour the repeated rows."""
    seen = summed(calls)
    return 2 * seen.oversampled_rows > seen.trained_rows and LEAK_SHARE <= _share(calls) < WHOLE_SHARE


def _is_natural_text(call: Evaluation) -> bool:
    return call.distinct_tokens >= max(call.tokens**NATURAL_GROWTH, MIN_DISTINCT)


def _share(calls: list[Evaluation]) -> float:
    return sum(call.trained_rows for call in calls) / sum(call.rows for call in calls)
