"""The changes that `why` knows: when each applies, how likely it is, and whether it took effect."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trainwreck.run.model import Run
from trainwreck.run.records.conditions import Conditions
from trainwreck.why.symptoms import FLAT, Observed, Symptom

LOWER, HIGHER = "lower-rate", "higher-rate"
MOST_RATES = 4  # each ten times further from the script's own
LOWEST_RATE, HIGHEST_RATE = 1e-5, 1.0  # a search skips the rates beyond these
HARD_CLIPPING = 100


@dataclass(frozen=True)
class Change:
    is_needed: Callable[[Conditions], object]  # true where what it takes away is in force
    needless: str  # why it does not apply otherwise
    rules_out: str  # if it does not help


_NO_RATE = "no optimizer stepped with a rate above 0"
CHANGES = {
    "float32": Change(
        lambda now: now.half_weights or now.autocast or now.half_tensors,
        "the run is in float32 already",
        "half precision",
    ),
    LOWER: Change(lambda now: now.first_rate, _NO_RATE, "too high a rate"),
    HIGHER: Change(lambda now: now.first_rate, _NO_RATE, "too low a rate"),
    "no-clipping": Change(
        lambda now: now.clipped_by,
        "no call of clip_grad_norm_ or clip_grad_value_ shrank a gradient",
        "gradient clipping",
    ),
    "shuffled": Change(
        lambda now: now.order in ("in-order", "stream"),
        "no DataLoader reads the rows in order",
        "the order of the data",
    ),
    "eager": Change(lambda now: now.attention, "no fused attention was seen", "the attention kernel"),
    "no-checkpointing": Change(
        lambda now: now.checkpointing, "gradient checkpointing is off", "gradient checkpointing"
    ),
    "no-compile": Change(lambda now: now.compiled, "nothing is compiled", "torch.compile"),
}
# Likeliest first. What a list leaves out comes after it, in the order above.
_STANDING_STILL = ("float32", HIGHER, "no-checkpointing", "no-clipping", LOWER)
_LIKELIEST = {
    "nonfinite": ("float32", LOWER, "eager", "no-compile"),
    "divergence": (LOWER, "float32", "shuffled"),
    "exploding-grad": (LOWER, "float32", "eager"),
    "spike": ("shuffled", LOWER, "float32"),
    "zero-loss": ("float32", "shuffled", "eager"),
    "autocast-cache-stale": _STANDING_STILL,
    FLAT: _STANDING_STILL,
    "targets-unrelated": _STANDING_STILL,
    "outputs-collapsed": (LOWER,),
    "updates-round-away": _STANDING_STILL,
}


def conditions_of(run: Run) -> list[Conditions]:
    """The last word of each rank."""
    return list({event.rank: event for event in run.events_of(Conditions)}.values())


def why_needless(change: str, plain: Observed, symptoms: Sequence[Symptom]) -> str | None:
    conditions = conditions_of(plain.run)
    if not conditions:
        return "the run's conditions could not be measured"
    if not any(map(CHANGES[change].is_needed, conditions)):
        return CHANGES[change].needless
    if change == HIGHER and not any(_LIKELIEST.get(one.name) == _STANDING_STILL for one in symptoms):
        return "the loss does not stand still"
    return None


def likeliest_first(plain: Observed, symptoms: Sequence[Symptom]) -> list[str]:
    clipped_by = max((now.clipped_by or 0 for now in conditions_of(plain.run)), default=0)
    is_choked = clipped_by > HARD_CLIPPING and symptoms[0].name == FLAT
    first = [*sorted(plain.suspects), *(["no-clipping"] if is_choked else [])]
    by_symptom = [change for symptom in symptoms for change in _LIKELIEST.get(symptom.name, ())]
    return list(dict.fromkeys([*first, *by_symptom, *CHANGES]))


def peak_rate(run: Run) -> float | None:
    rates = run.curve("learning_rate").values
    first = max((now.first_rate or 0 for now in conditions_of(run)), default=0)
    return max(float(rates[np.isfinite(rates)].max(initial=0)), first) or None


def factors(change: str, plain: Run) -> list[float]:
    """Of the learning rate, in the order in which to try them."""
    rate = peak_rate(plain)
    if change not in (LOWER, HIGHER) or rate is None:
        return [1.0]
    gap = rate / HIGHEST_RATE if change == LOWER else LOWEST_RATE / rate
    first = max(math.ceil(round(math.log10(gap), 6)), 1)
    return [10.0 ** (-power if change == LOWER else power) for power in range(first, first + MOST_RATES)]


def why_not_in_force(change: str, factor: float, plain: Run, changed: Run) -> str | None:
    """By what each rank measured, and not by what was asked of it."""
    before, after = conditions_of(plain), conditions_of(changed)
    if not after or len(after) < len(before):
        return "it could not be measured on every rank"
    if change in (LOWER, HIGHER):
        # Under a GradScaler, the first step that is taken may come later in the warm-up.
        old, new = (min(now.first_rate or 0 for now in side) for side in (before, after))
        is_scaled = old and new and abs(math.log10(new / old / factor)) < 0.5
        return None if is_scaled else "the optimizer did not step with the new rate"
    if change == "shuffled" and all(now.order == "stream" for now in after):
        ours, theirs = (run.curve("loss").values for run in (changed, plain))
        return "the stream gave the same losses" if np.array_equal(ours, theirs, equal_nan=True) else None
    if any(map(CHANGES[change].is_needed, after)):
        return f"the run still depends on {CHANGES[change].rules_out}"
    return None
