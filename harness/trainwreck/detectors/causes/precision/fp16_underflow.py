"""**What it checks.** Each row of a cross-entropy's gradient sums to 0: the target is pushed up by as much as all other
classes are pushed down. Where the logits are in fp16, the recorder sums some rows of the run's own gradient. The
check fails if a fifth of the push down is missing in two consecutive measurements, and the loss is averaged over so
many targets that probabilities of 0.001 get no gradient. From a quarter of that, it gives a note.

**Why it hurts.** fp16 rounds anything below 3e-8 to zero. With no loss scale and 100,000 tokens a step, that takes
the gradient of every class whose probability is under 0.003. Targets go up and too little pushes back, so the loss
falls, then climbs smoothly, even past uniform guessing. Nothing is NaN, and a lower learning rate only delays it.
A rate that is too high leaves the rows' sums at 0.

**Known false alarms.** A model with random weights, whose data uses only a few hundred of its classes, loses the
gradient at first and then recovers. A fused or compiled loss cannot be measured.

**Fix.** Use bf16, or fp16 with a GradScaler. `DataParallel` tells its threads that autocast is on, but not its dtype,
so bf16 autocast around it computes in fp16. Trainer did that with `bf16=True` up to transformers 4.29. Start one
process for each GPU with torchrun, or open autocast inside the model's `forward`.
"""

from itertools import pairwise

from trainwreck.detectors.base import TWO_STEPS, Fault, NotChecked, RunView, Severity, detector, lines
from trainwreck.run.measurements.scaling import HalfGradient, WideGradient
from trainwreck.run.records.settings import Settings

ROUNDS_TO_ZERO = 2.0**-25  # half of fp16's smallest number
LOST_SHARE = 0.2
# The probability below which a class gets no gradient. With no loss scale, these are 33,000 and 8,000 targets a step.
ERROR_PROBABILITY = 1e-3
NOTE_PROBABILITY = ERROR_PROBABILITY / 4


@detector(Settings, HalfGradient, WideGradient, at="backward, trainer")
def check(run: RunView) -> Fault | None:
    if run.events_of(WideGradient) and not run.events_of(HalfGradient):
        return None
    events = run.require(HalfGradient, "No cross-entropy was measured.")
    looks = [event for event in events if event.rank == events[0].rank]
    if len(looks) < 2 and _underflows(looks[0], NOTE_PROBABILITY):
        raise NotChecked("It needs two measurements.", TWO_STEPS)
    pairs = list(pairwise(looks))
    for pair in pairs:
        if all(_underflows(look, ERROR_PROBABILITY) for look in pair):
            return _fault(run, "error", pair[0], looks[-1])
    # A smaller batch loses much while its predictions are near uniform, and may recover.
    if pairs and all(_underflows(look, NOTE_PROBABILITY) for look in pairs[-1]):
        first = next(look for look in looks if _underflows(look, NOTE_PROBABILITY))
        return _fault(run, "note", first, looks[-1])
    return None


def _smallest_probability(look: HalfGradient) -> float:
    return ROUNDS_TO_ZERO / look.target_weight


def _underflows(look: HalfGradient, probability: float) -> bool:
    return look.lost >= LOST_SHARE and _smallest_probability(look) >= probability


def _fault(run: RunView, severity: Severity, first: HalfGradient, last: HalfGradient) -> Fault:
    is_scaled = run.settings.get("grad_scaler")
    probability = _smallest_probability(first)
    message = lines(
        f"The gradient of the logits underflows in fp16: at step {first.step:,}, {first.lost:.0%} of what pushes the "
        "wrong classes down was rounded to zero"
        + (f", and at step {last.step:,} it was {last.lost:.0%}." if last is not first else "."),
        f"Each target's loss counts for 1/{1 / first.target_weight:,.0f}, so a class with a probability under "
        f"{probability:.2g} gets no gradient. A lower learning rate does not change that.",
    )
    if "DataParallel" in run.settings.get("wrappers", ()) and not is_scaled:
        message += (
            "\nDataParallel's threads compute in fp16, even where autocast was opened around them with bf16."
        )
        fix = (
            "Start one process for each GPU with torchrun, or open bf16 autocast inside the model's forward."
        )
    elif is_scaled:
        fix = "Use bf16, or find out why the loss scale is so low, and pass every loss through scaler.scale."
    else:
        fix = "Use bf16, or scale the loss with torch.amp.GradScaler."
    evidence = first.measurements() | {"smallest_probability": probability}
    return Fault(severity, message, fix, first.step, evidence)
