"""**What it checks.** Few answers are cut off by the length limit. A row counts as cut if it has the greatest length
and its labels run to its end with no end-of-sequence token, while shorter rows do end in one. `check` counts the
whole data set, and `watch` the rows that are fed. Plain text, which has no answers, is not judged, and nor are the
pairs of DPO or the completions of GRPO. It also reports a chat template that leaves out a fifth of the words of the
chats' last answers, as some do with the reasoning. That is not checked where a `map` was read from the cache, and its
rows do not show what became of the answers. A tokenizer's `text_target` keeps its end-of-sequence token when it is
cut, so there the tokens that were cut off are counted. Half of all the targets' tokens is a warning, and less is a
note.

**Why it hurts.** The model never sees how those answers end, so it learns to write on where it should stop.

**Known false alarms.** None is known. If you accept the loss to save memory, ignore this detector.

**Fix.** Raise `max_length`, or drop the rows that do not fit. Train with a template that keeps the whole answer.
"""

from contextlib import suppress

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, gravest, lines
from trainwreck.detectors.dataset_counts import among, latest_counts, least_share
from trainwreck.detectors.map_stages import PARTS, cannot_tell, place_of, unheard_maps
from trainwreck.run.measurements.dataset import DatasetCounts
from trainwreck.run.records.data import TARGETS, Data
from trainwreck.run.records.settings import Settings

FEWEST_ROWS = 5
MOSTLY, MOST_CHATS = 0.9, 0.5
WARNING_SHARE, NOTE_SHARE = 0.2, 0.02


@detector(
    Settings,
    DatasetCounts,
    Data,
    parts=PARTS,
    at="arguments, trainer, loader",
    follows=("labels", "data", "tokenizer"),
)
def check(run: RunView) -> Fault | None:
    if fault := next(filter(None, map(_dropped_by_the_template, run.events_of(Data))), None):
        return fault
    of_targets = gravest(map(_cut_targets, run.events_of(Data)))
    if of_targets and of_targets.severity != "note":
        return of_targets
    try:
        return _in_the_rows(run) or of_targets
    except NotApplicable:
        if of_targets:
            return of_targets
        raise


def _in_the_rows(run: RunView) -> Fault | None:
    of_chats = [one for one in unheard_maps(run) if one.details.get("may_be_chats", True)]
    unseen = [one for one in of_chats if one.details["share_explained"] <= MOST_CHATS]
    if not unseen or not run.events_of(DatasetCounts):
        return _cut_at_the_limit(run)
    with suppress(NotApplicable):
        if fault := _cut_at_the_limit(run):
            return fault
    raise cannot_tell(unseen[0], "whether a chat template dropped text")


def _cut_at_the_limit(run: RunView) -> Fault | None:
    counts = latest_counts(run)
    if counts.cut < FEWEST_ROWS or (share := least_share(counts.cut, counts)) < NOTE_SHARE:
        return None
    if counts.shorter_ended < max(FEWEST_ROWS, MOSTLY * counts.shorter):
        raise NotApplicable(
            "Shorter rows do not end in a special token, so a whole answer looks like a cut one."
        )
    return Fault(
        "warning" if share >= WARNING_SHARE else "note",
        f"{among(counts.cut, counts)} are cut off at {counts.longest:,} tokens, before their answer ends.",
        "Raise the length limit, or drop the rows that do not fit.",
        counts.step,
        {"cut": counts.cut, "counted": counts.rows, "scope": counts.scope, "length": counts.longest},
        setting="max_length",
    )


def _cut_targets(stage: Data) -> Fault | None:
    kept, cut, rows = (stage.details.get(name, 0) for name in ("tokens_kept", "tokens_cut", "rows_cut"))
    if stage.name != TARGETS or rows < max(FEWEST_ROWS, NOTE_SHARE * (stage.rows_in or 0)):
        return None
    return Fault(
        "warning" if cut >= kept else "note",
        f"The tokenizer cuts off {stage.about}{rows:,} of {stage.rows_in:,} targets, "
        f"and with them {cut / (kept + cut):.0%} of the targets' tokens.",
        "Raise the length limit of the targets, or drop the rows that do not fit.",
        stage.step,
        dict(stage.details),
        location=place_of(stage),
        setting="max_length",
    )


def _dropped_by_the_template(stage: Data) -> Fault | None:
    words, lost, rows = (stage.details.get(name, 0) for name in ("words", "words_lost", "rows_cut"))
    is_common = rows >= max(FEWEST_ROWS, WARNING_SHARE * (stage.rows_in or 0))
    if stage.name != "chat-template" or not is_common or lost < WARNING_SHARE * words:
        return None
    message = lines(
        f"The chat template leaves out {lost / words:.0%} of the words of the last answer, "
        f"in {stage.about}{rows:,} of {stage.rows_in:,} chats.",
        "The model is never trained on them.",
    )
    fix = "Compare a row with apply_chat_template(row, tokenize=False), and use a template that keeps the answer."
    return Fault(
        "warning", message, fix, stage.step, dict(stage.details), setting="chat_template", at="tokenizer"
    )
