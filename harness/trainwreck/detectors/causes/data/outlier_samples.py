"""**What it checks.** No sample's loss per token lies far above that of the samples around it. Each document of a
packed sequence is a sample, on whichever rank it ran. The distance is counted in the run's own spread between samples,
and a short sample counts for less. The model must be seen to be well at the same time: on the step's other samples, or
on the next steps. Where it is not, does worse than a uniform guess, or has got worse, the data is not blamed. A sample
that stands out less far is junk all the same if it has no easy tokens: nine in ten cost more than the median token
nearby.

**Why it hurts.** Rows such as encoded files, markup or text in the wrong encoding pull the weights hard in
a useless direction, and inflate Adam's variance for many steps. The logged loss is a mean over tokens, ranks
and steps, so it shows a run of such rows as a spike, and hides a single one.

**Known false alarms.** A row can be rare and right: one text in another language, or code among prose. Such
a row has easy tokens, so unless it stands very far out it is a note, which does not change the verdict. It
does not judge classification or preference losses, where one hard example is ordinary.

**Fix.** Read the rows with `trainwreck inspect --step N`, then drop or repair them and look for more of
their kind. A lower rate and clipping shrink the update, and leave the rows in.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainwreck.detectors.base import PLAIN_LOSS, Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.evidence import rows_of
from trainwreck.detectors.objective import require_fixed_targets
from trainwreck.detectors.sample_scores import Scores, score_samples
from trainwreck.detectors.symptoms.curves import CURVES
from trainwreck.detectors.wording import counted, listed, quoted
from trainwreck.run import format
from trainwreck.run.records.progress import KeptBatch
from trainwreck.run.samples import Sample

MIN_SAMPLES = 24
MIN_TOKENS = 12
MIN_EXCESS = 1.5  # nats a token: about a fifth of the usual probability
MIN_JUNK_LOSS = 3.5  # below it, a row is ordinary text that stands out among rows learned by heart
LOOK_SIGMAS, NOTE_SIGMAS, HIGH_SIGMAS, WARNING_SIGMAS = 2.5, 4.0, 7.0, 10.0
# The share of ordinary tokens that are cheaper than a sample's easiest tenth. Real text seldom passes 0.3.
NO_EASY_TOKENS, FEW_EASY_TOKENS = 0.5, 0.35
MIN_TOKENS_FOR_EASE = 24
MAX_BATCHES_READ = 12
QUOTED_TOKENS = 32
RECOVERY_STEPS = 3
WORSENED = 1.3  # times its own best. A model that has got so much worse is sure and wrong on good rows too
MAX_STEPS_EXAMINED = 200


@dataclass(frozen=True, eq=False)
class _Outliers:
    step: int
    level: float  # what the model makes of ordinary samples at this step
    samples: NDArray[Any]
    ranks: NDArray[Any]
    sigmas: NDArray[Any]
    junk: bool

    @property
    def excess(self) -> NDArray[Any]:
        return (self.samples["loss"] - self.level) * self.samples["supervised"]


@detector(
    *CURVES,
    KeptBatch,
    parts=("sample-loss",),
    at="trainer, loader",
    follows=("precision", "optimizer"),
    sure="once-it-lasts",
)
def check(run: RunView) -> Fault | None:
    require_fixed_targets(run)
    scores = score_samples(run)
    if scores is None:
        if not any(rank.samples["length"].any() for rank in run.ranks):
            raise NotApplicable("It judges losses over tokens, and no batch of tokens was seen.")
        raise NotChecked("No loss was seen for single samples, as with a fused loss.", PLAIN_LOSS)
    flags = np.concatenate([rank.samples["flags"] for rank in scores.ranks])
    if run.settings.get("objective") or (flags & format.PER_SEQUENCE).any():
        raise NotApplicable("It judges losses over tokens, and this loss is another kind.")
    if (flags & format.UNKNOWN_AXIS).any():
        raise NotChecked(
            "It is not known which axis of the batch holds the samples.",
            "Draw the batches from a DataLoader, with the samples first.",
        )
    if len(flags) < MIN_SAMPLES:
        raise NotChecked(f"It needs {MIN_SAMPLES} samples with a finite loss.", "Train for longer.")
    found = [
        outliers
        for nth, place in enumerate(_candidates(scores))
        if (outliers := _outliers_at(run, scores, place, read_tokens=nth < MAX_BATCHES_READ))
    ]
    if not found:
        return None
    worst = max(found, key=lambda outliers: (outliers.junk, outliers.sigmas.sum()))
    others = [other for other in found if other is not worst and other.junk == worst.junk]
    return _fault(run, worst, sorted(others, key=lambda other: other.step))


def _candidates(scores: Scores) -> list[int]:
    highest = np.zeros(len(scores.steps))
    for rank in scores.ranks:
        odd = (rank.sigmas >= LOOK_SIGMAS) & (rank.samples["supervised"] >= MIN_TOKENS)
        np.maximum.at(highest, rank.places[odd], rank.sigmas[odd])
    return [place for place in np.argsort(-highest)[:MAX_STEPS_EXAMINED].tolist() if highest[place]]


def _outliers_at(run: RunView, scores: Scores, place: int, read_tokens: bool) -> _Outliers | None:
    parts = [rank.samples[slice(*rank.places.searchsorted([place, place + 1]))] for rank in scores.ranks]
    samples = np.concatenate(parts)
    ranks = np.repeat([rank.rank for rank in scores.ranks], [len(part) for part in parts])
    signs_of_health = scores.means[place + 1 : place + 1 + RECOVERY_STEPS].tolist()
    long_enough = samples["supervised"] >= MIN_TOKENS
    if long_enough.sum() > 1:
        signs_of_health.append(np.quantile(samples["loss"][long_enough], 0.25, method="lower"))
    if not signs_of_health:
        return None
    level = float(max(scores.usual[place], min(signs_of_health)))
    if level > WORSENED * max(float(scores.usual[: place + 1].min()), MIN_EXCESS):
        return None
    if level > math.log(run.settings.get("vocab_size") or math.inf):
        return None  # it does worse than a guess on every row
    sigmas = scores.sigmas_above(samples, place, level)
    high = (sigmas >= LOOK_SIGMAS) & (samples["loss"] - level >= MIN_EXCESS) & long_enough
    step, junk = int(scores.steps[place]), high & (sigmas >= WARNING_SIGMAS)
    if (high & ~junk).any() and read_tokens:
        floors = _floors(run, step, samples, high)
        # A model that starts from scratch has no easy tokens in rare text either, but finds it easier than it did.
        is_strange = (sigmas >= NOTE_SIGMAS) | (samples["loss"] > scores.means[0])
        junk |= high & is_strange & (floors >= NO_EASY_TOKENS)
        junk |= high & (sigmas >= HIGH_SIGMAS) & ~(floors < FEW_EASY_TOKENS)
    junk &= samples["loss"] >= MIN_JUNK_LOSS
    odd = junk if junk.any() else high & (sigmas >= NOTE_SIGMAS)
    return (
        _Outliers(step, level, samples[odd], ranks[odd], sigmas[odd], bool(junk.any())) if odd.any() else None
    )


def _floors(run: RunView, step: int, samples: NDArray[Any], high: NDArray[Any]) -> NDArray[Any]:
    """For each of the `high` samples, the share of ordinary tokens below its easiest tenth. NaN if unknown."""
    floors = np.full(len(samples), np.nan)
    lowest = samples["loss"][high].min()
    kept = [sample for sample in run.batches.samples(step) if sample.loss is not None]
    # The step before keeps a small batch from being its own yardstick.
    others = [
        sample for sample in [*kept, *run.batches.samples(step - 1)] if (sample.loss or np.inf) < lowest
    ]
    ordinary = np.array([loss for sample in others for loss in _token_losses(sample)])
    for sample in kept if len(ordinary) >= 2 * MIN_TOKENS_FOR_EASE else ():
        if len(losses := _token_losses(sample)) >= MIN_TOKENS_FOR_EASE:
            floors[high & (samples["loss"] == sample.loss)] = (ordinary < np.quantile(losses, 0.1)).mean()
    return floors


def _token_losses(sample: Sample) -> list[float]:
    return [token.loss for token in sample.tokens if token.loss is not None]


def _fault(run: RunView, worst: _Outliers, others: list[_Outliers]) -> Fault:
    order = np.argsort(-worst.excess)
    samples, ranks = worst.samples[order], worst.ranks[order]
    # A kept batch has every sample of the step, where the step's summary has only some.
    kept = run.batches.samples(worst.step)
    lowest = samples["loss"].min()
    odd = [
        s
        for s in kept
        if s.loss is not None and s.loss >= lowest and (s.supervised_tokens or 0) >= MIN_TOKENS
    ]
    rows = rows_of(odd) or _rows(samples)
    count = len(odd) or len(samples)
    share = sum(sample.share or 0 for sample in odd)
    loss = float(np.average(samples["loss"], weights=samples["supervised"]))
    other_rows = [row for other in others for row in _rows(other.samples) if row not in rows]

    other_steps = [other.step for other in others]
    of_rows = f": {listed('row', other_rows)}" if other_rows else ""
    where = f" on {listed('rank', ranks.tolist())}" if len(run.ranks) > 1 else ""
    which = listed("row", rows).capitalize() if rows else counted(count, "sample")
    text = next((_costliest_words(sample) for sample in odd if sample.text), None)
    message = lines(
        f"{which}{where} had a loss of {loss:.2f} per token at step {worst.step:,}, "
        f"against {worst.level:.2f} for the rest.",
        f"That is {share:.0%} of the step's loss, from {count} of its {counted(len(kept), 'sample')}."
        if odd
        else None,
        text and f"The text with the highest loss reads {quoted(text)}",
        f"The same at {listed('step', other_steps)}{of_rows}." if others else None,
    )
    evidence = {
        "rows": rows,
        "ranks": sorted(set(ranks.tolist())),
        "loss": loss,
        "usual_loss": worst.level,
        "sigmas": float(worst.sigmas.max()),
        "share": share if odd else None,
        "other_steps": other_steps,
        "other_rows": other_rows,
    }
    fix = f"Read them with `trainwreck inspect --step {worst.step}`, then drop or repair the rows that are junk."
    return Fault("warning" if worst.junk else "note", message, fix, worst.step, evidence, rank=int(ranks[0]))


def _costliest_words(sample: Sample) -> str:
    tokens = [token for token in sample.tokens if token.supervised] or sample.tokens
    totals = np.convolve([token.loss or 0.0 for token in tokens], np.ones(QUOTED_TOKENS), "valid")
    start = int(totals.argmax()) if len(tokens) > QUOTED_TOKENS else 0
    return "".join(token.text for token in tokens[start : start + QUOTED_TOKENS])


def _rows(samples: NDArray[Any]) -> list[int]:
    return list(dict.fromkeys(row for row in samples["row"].tolist() if row != format.UNKNOWN))
