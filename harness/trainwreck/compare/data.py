"""The second stage: what the model is fed."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from trainwreck.compare.noise import Noise, gaps
from trainwreck.compare.result import Difference
from trainwreck.compare.samples import Seen, kept_samples
from trainwreck.compare.side import Side
from trainwreck.compare.step import Step
from trainwreck.compare.wording import changed, contrasted, rows_named
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.data import Labels
from trainwreck.run.samples import Sample, Token

SHOWN_TOKENS = 4
ALIGNED_SHARE = 0.9
_ANSWERS = {"label": "label", "target": "target", "end_label": "end position", "labels": "list of labels"}
_PREDICTED = ("its own token", "the next token", "the token after the next")


def data_difference(step: Step) -> Difference | None:
    before, after = step.samples
    contents = [[one.content for one in side] for side in step.samples]
    if contents[0] == contents[1]:
        others = sum(_is_another(*pair, step.noise) for pair in zip(before, after, strict=True))
        if not others and not _are_other_rows(step):
            return None
    elif step.old.split != step.new.split and _differ_by_padding(step):
        return None
    else:
        others = (Counter(contents[1]) - Counter(contents[0])).total()

    lines = []
    if len(before) != len(after):
        lines.append(f"The number of samples is {changed(len(before), len(after))}.")
    lost, gained = _rows_missing(before, after), _rows_missing(after, before)
    for which, rows, other in (("old", lost, after), ("new", gained, before)):
        if rows:
            repeats = not set(rows).isdisjoint(one.row for one in other)
            lines.append(f"Only the {which} run {'repeats' if repeats else 'has'} {rows_named(rows)}.")
    if edited := _edited_rows(step):
        lines.append(_how_they_differ(edited, len(after)))
        lines += _example(step, edited[0][0].row) if step.old.quotable else []
    elif others and not (lost or gained):
        lines.append(f"{others:,} of the new run's {len(after):,} samples are not among the old run's.")
    lines += _alignment(step)
    totals = [sum(one.supervised or 0 for one in side) for side in step.samples]
    if totals[0] != totals[1] and any(one.length for one in before):
        lines.append(f"The number of tokens in the loss is {changed(*totals)}.")
    rows = sorted({*lost, *gained, *(one.row for one, _ in edited if one.row is not None)})
    is_other_data = bool(lost and gained) or (not rows and 2 * others > len(after))
    return step.differs("data", *lines, rows=rows, unrelated=is_other_data)


def _alignment(step: Step) -> list[str]:
    before, after = (_predicted_token(side, step.number) for side in (step.old, step.new))
    if before is None or after is None or before == after:
        return []
    shift = counted(abs(after - before), "position")
    targets = f"{_PREDICTED[after]} in the new run, and {_PREDICTED[before]} in the old"
    return [f"The labels differ by a shift of {shift}: each position is trained to predict {targets}."]


def _predicted_token(side: Side, step: int) -> int | None:
    """How far ahead of its position the target lies among the inputs."""
    for labels in side.run.events_of(Labels):
        if labels.step == step - side.shift and labels.compared:
            counts = labels.same, labels.next, labels.later
            return counts.index(max(counts)) if max(counts) > ALIGNED_SHARE * labels.compared else None
    return None


def _is_another(old: Seen, new: Seen, noise: Noise) -> bool:
    if old.content != new.content or old.inputs is None or new.inputs is None:
        return old.content != new.content
    size = float(np.abs(np.nan_to_num(old.inputs)).max(initial=0))
    return bool(gaps(old.inputs, new.inputs, size).max(initial=0) > noise.floor("forward"))


def _are_other_rows(step: Step) -> bool:
    """Where the recordings hold no content. Other row numbers alone may be the same data in another order."""
    before, after = step.samples
    has_content = any(one.tokens is not None or one.inputs is not None for one in before)
    return not has_content and bool(_rows_missing(before, after)) and not _losses_agree(step)


def _differ_by_padding(step: Step) -> bool:
    """With no attention mask, padding looks like tokens, and each split of a batch has its own."""
    lengths = [sorted(one.length for one in side) for side in step.samples]
    counts = [sorted(one.supervised or 0 for one in side) for side in step.samples]
    return lengths[0] != lengths[1] and counts[0] == counts[1] and _losses_agree(step)


def _losses_agree(step: Step) -> bool:
    old, new = (np.sort([one.loss for one in side if one.loss is not None]) for side in step.samples)
    return bool(len(old) and gaps(old, new, 1.0).max() <= step.noise.allowed("forward"))


def _rows_missing(own: list[Seen], other: list[Seen]) -> list[int]:
    if any(one.row is None for one in (*own, *other)):
        return []
    return sorted(Counter(one.row or 0 for one in own) - Counter(one.row or 0 for one in other))


def _edited_rows(step: Step) -> list[tuple[Seen, Seen]]:
    """Rows that both runs have, with other content. A row may be several samples, as a preference pair is."""
    before, after = step.samples
    by_row: dict[int | None, list[Seen]] = {}
    for one in after:
        by_row.setdefault(one.row, []).append(one)
    return [
        (one, by_row[one.row][0])
        for one in sorted(before, key=lambda one: one.row or 0)
        if one.row is not None and one.row in by_row
        if all(_is_another(one, twin, step.noise) for twin in by_row[one.row])
    ]


def _how_they_differ(edited: list[tuple[Seen, Seen]], samples: int) -> str:
    rows = list(dict.fromkeys(old.row or 0 for old, _ in edited))
    if any((old.tokens, old.length) != (new.tokens, new.length) for old, new in edited):
        what = "other tokens"
    elif any(old.inputs != new.inputs for old, new in edited):
        what = "other input values"
    else:
        what = "the same inputs and other labels"
    return f"{len(edited):,} of {samples:,} samples have {what}: {rows_named(rows)}."


def _example(step: Step, row: int | None) -> list[str]:
    """The first token of one row at which the two part, where both recordings kept its text."""
    kept = (kept_samples(side, step.number) for side in (step.old, step.new))
    found = [[sample for sample in samples if sample.row == row] for samples in kept]
    if len(found[0]) != 1 or len(found[1]) != 1:
        return []
    (before,), (after,) = found
    for name, noun in _ANSWERS.items():
        if name in before.answers and name in after.answers and before.answers[name] != after.answers[name]:
            worded = contrasted if name == "labels" else changed
            return [f"The {noun} of row {row} is {worded(before.answers[name], after.answers[name])}."]
    return _first_other_token(before, after) if before.tokens and after.tokens else []


def _first_other_token(old: Sample, new: Sample) -> list[str]:
    pairs = list(zip(old.tokens, new.tokens, strict=False))
    at = next((index for index, (was, now) in enumerate(pairs) if was.id != now.id), len(pairs))
    if at < max(len(old.tokens), len(new.tokens)):
        texts = _quoted(old.tokens[at:]), _quoted(new.tokens[at:])
        if texts[0] == texts[1] or (old.text and old.text == new.text):
            return [
                f"From position {at}, row {old.row} has the same text as other ids, so the tokenizers differ."
            ]
        return [f"From position {at}, row {old.row} has {contrasted(*texts)}."]
    for at, (was, now) in enumerate(pairs):
        if was.supervised != now.supervised:
            which = "old" if was.supervised else "new"
            return [
                f"In row {old.row}, {was.text!r} at position {at} is in the loss only in the {which} run."
            ]
    return []


def _quoted(tokens: Sequence[Token]) -> str:
    return repr("".join(token.text for token in tokens[:SHOWN_TOKENS])) if tokens else "nothing"
