"""**What it checks.** Every sample has at least one token that counts in the loss. For a sample that has none,
it says why: the sample was cut at the length limit before its answer began, or it holds the text that comes
before the other samples' answers, but as other tokens, so that a search for the marker missed it.
It also counts the rows that SFTTrainer drops before training, because truncation left them no label, and
finds a batch of an evaluation whose loss is NaN for want of one.

**Why it hurts.** Such a row teaches nothing. A whole batch of them has a mean loss of 0/0, which is NaN,
and Trainer logs that as 0.0 or as the recent average.

**Known false alarms.** Packing can cut a prompt off from its answer, so parts of rows are not counted. Neither
are the short rows that masked language modelling leaves unmasked by chance. A small share of rows is a note.

**Fix.** For truncation, raise the length limit or shorten the prompt and not the answer. For a marker,
build the labels from the lengths of the prompt and the answer, as trl does for prompt and completion columns.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from os.path import commonprefix

import numpy as np

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, Severity, detector, lines
from trainwreck.detectors.nans import what_the_log_showed
from trainwreck.detectors.wording import counted, listed, quoted
from trainwreck.run import format
from trainwreck.run.measurements.data import DroppedRows, Labels
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.progress import KeptBatch, Log
from trainwreck.run.samples import Sample

WARNING_SHARE = 0.05
WARNING_COUNT = 4
CHANCE_MULTIPLE = 3
STEPS_READ = 24
MIN_MARKER_CHARACTERS = 4
_MARKER_TOKENS = 12

_FIXES = {
    "marker": "Build the labels from the prompt's length, or search for the marker as it is tokenized in context.",
    "truncation": "Raise the length limit, or shorten the prompt and keep the answer.",
    "unknown": "Check how the labels are built: every label of these rows is -100.",
}


@detector(
    Log,
    Labels,
    DroppedRows,
    KeptBatch,
    Batch,
    at="trainer, loader, forward",
    warned="Could not find (response|instruction) key|Mismatch between tokenized prompt",
)
def check(run: RunView) -> Fault | None:
    fault = _in_training(run)
    return fault if fault and fault.severity != "note" else _in_an_evaluation(run) or fault


def _in_an_evaluation(run: RunView) -> Fault | None:
    empty = [one for one in run.events_of(Batch) if one.phase == "eval" and one.details.get("without_labels")]
    if not empty:
        return None
    rows = sorted({row for one in empty for row in one.rows or ()})
    message = lines(
        f"A batch of the evaluation has no supervised token{': ' + listed('row', rows) if rows else ''}.",
        "Its loss is 0/0, so the evaluation's loss is NaN, and is never the best.",
    )
    fix = f"Its {empty[0].shape[-1]:,} labels are all -100. Raise the length limit, or drop such rows."
    return Fault(
        "warning", message, fix, empty[0].step, {"rows": rows, "reason": "evaluation"}, at="evaluation"
    )


def _in_training(run: RunView) -> Fault | None:
    dropped = next(map(_dropped, run.events_of(DroppedRows)), None)
    if dropped is None:
        return _fed(run)
    with suppress(NotChecked):
        if dropped.severity == "note":
            return _fed(run) or dropped
    return dropped


def _dropped(found: DroppedRows) -> Fault:
    count, limit = found.given - found.kept, found.max_length
    share = count / found.given
    cut = found.longest > limit
    message = lines(
        f"SFTTrainer dropped {count:,} of {counted(found.given, 'row')} before training, "
        f"as they had no supervised token. Among them: {listed('row', found.rows)}.",
        f"Their prompts fill max_length={limit}, so truncation cut off their answers. "
        f"One has {found.longest:,} tokens."
        if cut
        else None,
    )
    reason = "truncation" if cut else "unknown"
    evidence = {"rows": found.rows, "share": share, "reason": reason, "dropped": count}
    return Fault(
        _severity(count, share),
        message,
        _FIXES[reason],
        found.step,
        evidence,
        setting="max_length" if cut else None,
    )


def _severity(count: int, share: float) -> Severity:
    return "warning" if share >= WARNING_SHARE and count >= WARNING_COUNT else "note"


def _fed(run: RunView) -> Fault | None:
    seen, parts, empty_steps = 0, [], []
    for rank in run.ranks:
        samples = rank.samples
        whole = (samples["supervised"] != format.UNKNOWN) & (samples["flags"] & format.FRAGMENT == 0)
        seen += int(whole.sum())
        parts.append(samples[whole & (samples["supervised"] == 0)])
        if len(parts[-1]):
            supervised_steps = samples["step"][samples["supervised"] != 0]
            nan_steps = rank.curve("loss").steps[np.isnan(rank.curve("loss").values)]
            # NaN weights make every sample's loss NaN. An empty micro-batch does it with none.
            spoiled = np.setdiff1d(nan_steps, samples["step"][np.isnan(samples["loss"])])
            steps = np.unique(parts[-1]["step"])
            empty = ~np.isin(steps, supervised_steps) | np.isin(steps, spoiled)
            empty_steps += [(step, rank.rank) for step in steps[empty].tolist()]
    if not seen:
        raise NotApplicable("No labels were seen.")
    unsupervised = np.concatenate(parts)
    if not len(unsupervised):
        return None

    share = len(unsupervised) / seen
    nan_steps_found = sorted({step for step, _ in empty_steps if math.isnan(run.curve("loss").at(step) or 0)})
    if not nan_steps_found and _by_chance(run):
        return None
    severity = _severity(len(unsupervised), share)
    if nan_steps_found or (severity == "warning" and share == 1):
        severity = "error"
    step, rank_number = min(
        (int(part["step"][0]), rank.rank) for part, rank in zip(parts, run.ranks, strict=True) if len(part)
    )
    rows = sorted(set(unsupervised["row"].tolist()) - {format.UNKNOWN})
    reason, why = _why(run, np.unique(unsupervised["step"]).tolist())
    log_line, logged = what_the_log_showed(run, nan_steps_found[0]) if nan_steps_found else (None, None)
    message = lines(
        f"{len(unsupervised):,} of {counted(seen, 'sample')} had no supervised token"
        + (f": {listed('row', rows)}." if rows else "."),
        why,
        f"A batch of only such rows has a loss of 0/0, so {listed('step', nan_steps_found)} had a NaN loss."
        if nan_steps_found
        else None,
        log_line,
    )
    evidence = {"rows": rows[:1000], "share": share, "reason": reason, "nan_steps": nan_steps_found[:1000]}
    return Fault(
        severity, message, _FIXES[reason], step, evidence | {"logged_loss": logged}, rank=rank_number
    )


def _by_chance(run: RunView) -> bool:
    """Masked language modelling draws its targets at random, and now and then draws none in a short row."""
    looks = run.events_of(Labels)
    if not looks or any(event.generative for event in looks):
        return False
    samples = np.concatenate([rank.samples for rank in run.ranks])
    samples = samples[samples["supervised"] != format.UNKNOWN]
    places = np.maximum(samples["length"] - 2, 1)  # without the special token at each end
    rate = min(samples["supervised"].sum() / places.sum(), 1)
    expected = ((1 - rate) ** places).sum()
    return bool(rate > 0 and (samples["supervised"] == 0).sum() <= CHANCE_MULTIPLE * (expected + 1))


def _why(run: RunView, steps: list[int]) -> tuple[str, str | None]:
    kept = [step for step in run.batches.steps() if step <= run.last_step]
    wanted = sorted({*sorted(set(steps) & set(kept))[:STEPS_READ], *kept[:STEPS_READ]})
    samples = [sample for step in wanted for sample in run.batches.samples(step)]
    masked = [sample for sample in samples if sample.supervised_tokens == 0]
    marker = _marker(samples)
    unmatched = [sample for sample in masked if marker and marker in (sample.text or "").rstrip()[:-1]]
    if marker and 2 * len(unmatched) > len(masked):
        good = next(
            sample for sample in samples if sample.supervised_tokens and marker in (sample.text or "")
        )
        found, missed = _spelling(good, marker), _spelling(unmatched[0], marker)
        how = (
            f", but {_difference(missed, found)}tokenized as {missed} and not {found}"
            if found != missed
            else ", but every label after it is -100"
        )
        return "marker", f"They hold the marker {quoted(marker)} that the other rows' answers follow{how}."
    longest = max(int(rank.samples["length"].max(initial=0)) for rank in run.ranks)
    lengths = [sample.length for sample in masked]
    if lengths and 2 * lengths.count(longest) > len(lengths):
        return (
            "truncation",
            f"They fill the length limit of {longest:,} tokens, so truncation cut off their answers.",
        )
    return "unknown", None


def _marker(samples: Sequence[Sample]) -> str | None:
    """The text that stands just before the answer in every sample that has one."""
    endings = []
    for sample in samples:
        first = next((i for i, token in enumerate(sample.tokens) if token.supervised), 0)
        if first > 1 and sample.text:
            endings.append(
                "".join(token.text for token in sample.tokens[max(first - _MARKER_TOKENS, 0) : first])
            )
    if not endings:
        return None
    # What follows the last line break is the marker itself, and not the end of a prompt.
    shared = commonprefix([ending.rstrip()[::-1] for ending in endings])  # noqa: RUF071
    marker = shared[::-1].rpartition("\n")[2].strip()
    return marker if len(marker) >= MIN_MARKER_CHARACTERS else None


def _difference(missed: list[str], found: list[str]) -> str:
    has_space = ["".join(tokens).startswith(" ") for tokens in (missed, found)]
    if has_space[0] == has_space[1]:
        return ""
    return f"{'with a' if has_space[0] else 'without their'} leading space, so it is "


def _spelling(sample: Sample, marker: str) -> list[str]:
    start = (sample.text or "").index(marker)
    ends = np.cumsum([len(token.text) for token in sample.tokens])
    first, last = ends.searchsorted(start, "right"), ends.searchsorted(start + len(marker))
    return [token.text for token in sample.tokens[int(first) : int(last) + 1]]
