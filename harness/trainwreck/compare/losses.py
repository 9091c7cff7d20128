"""The third and fourth stages: what the model makes of each sample, and the loss that is made of that."""

import numpy as np

from trainwreck.compare.noise import GROWTH, gaps
from trainwreck.compare.result import Difference
from trainwreck.compare.samples import Seen
from trainwreck.compare.step import Step
from trainwreck.compare.wording import changed, ratio, rows_named, share, times
from trainwreck.run.model import Floats

NEGLIGIBLE_LOSS = 1e-2  # a policy loss is a sum that cancels to 0, but for the rounding of its terms
OUTPUT_GAIN = 4.0  # an output's relative rounding error over that of its loss
_DROPOUT = "Dropout is on, and another split, seed or restart draws other masks. Set it to 0 to see past it."
_SAME_OUTPUT = "The model's output agrees for each sample, so the formula or the averaging differs."
_NO_OUTPUT = "The recordings do not hold each sample's output here, so the cause may lie in an earlier stage."


def forward_difference(step: Step) -> Difference | None:
    before, after = step.samples
    if not before:
        return None
    if [one.content for one in before] != [one.content for one in after]:  # by their padding alone
        before, after = (sorted(side, key=lambda one: one.loss or 0.0) for side in step.samples)
    # A cross-entropy near 0 carries the rounding error of its logits, which does not shrink with it.
    by_loss = gaps([one.loss or 0.0 for one in before], [one.loss or 0.0 for one in after], cushion=1.0)
    found = np.maximum(by_loss, _output_gaps(before, after) / OUTPUT_GAIN)
    allowed = step.noise.allowed("forward")
    if step.noise.accept("forward", np.sqrt(np.mean(found**2)), allowed):
        return None

    odd = [int(index) for index in np.argsort(-found) if found[index] > allowed]
    rows = list(dict.fromkeys(row for index in odd if (row := after[index].row) is not None))
    which = f": {rows_named(rows)}" if rows and len(odd) < len(found) else ""
    lines = [
        f"On the same data, the model's output differs for {len(odd):,} of {len(found):,} samples{which}."
    ]
    was, now = before[odd[0]], after[odd[0]]
    if was.loss is not None and now.loss is not None and by_loss[odd[0]]:
        sample = "one sample" if now.row is None else f"row {now.row}"
        lines.append(f"The loss of {sample} is {changed(was.loss, now.loss)}.")
    if _draws_other_masks(step):
        lines.append(_DROPOUT)
    return step.differs("forward", *lines, rows=sorted(rows))


def _output_gaps(before: list[Seen], after: list[Seen]) -> Floats:
    old, new = (np.array([one.outputs or [0.0] for one in side]) for side in (before, after))
    if old.shape != new.shape:
        return np.zeros(len(before))
    size = float(np.abs(old[np.isfinite(old)]).max(initial=0))
    return gaps(old, new, size).max(axis=1)


def _draws_other_masks(step: Step) -> bool:
    old, new = step.old, step.new
    drop = all(any(map(side.settings.get, ("dropout", "config.attention_dropout"))) for side in (old, new))
    restarts = max(old.steps[0], new.steps[0]) == step.number > min(old.steps[0], new.steps[0])
    reseeded = old.settings.get("seed") != new.settings.get("seed")
    return drop and bool(old.split != new.split or reseeded or restarts)


def loss_difference(step: Step) -> Difference | None:
    if not (losses := step.figures("loss")):
        return None
    noise, first = step.noise, step.samples[0][:1]
    if any(one.loss is not None for one in first):
        allowed = max(noise.allowed("loss"), GROWTH * _share_moved(step))
    else:
        allowed = max(noise.allowed("loss", "forward"), noise.floor("forward"))
    gap, factor = float(gaps(*losses, NEGLIGIBLE_LOSS)), ratio(*losses)
    if noise.accept("loss", gap, allowed):
        return None
    size = "" if factor is None else f": {times(factor)}" if gap > 0.1 else f", a gap of {share(gap)}"
    saw_forward = any(one.loss is not None or one.outputs is not None for one in first)
    cause = _SAME_OUTPUT if saw_forward else _NO_OUTPUT
    return step.differs("loss", f"The loss is {changed(*losses)}{size}.", cause, factor=factor)


def _share_moved(step: Step) -> float:
    """By how much rounding has moved the samples' own losses."""
    old, new = (np.sort(np.nan_to_num([one.loss or 0.0 for one in side], posinf=0)) for side in step.samples)
    return float(np.abs(old - new).sum() / (np.abs(old).sum() or 1.0))
