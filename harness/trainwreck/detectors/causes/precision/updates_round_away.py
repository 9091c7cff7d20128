"""**What it checks.** The weights are precise enough to hold the optimizer's steps. For a sample of the values that
have a gradient, a typical step at the schedule's peak rate is compared with half the distance to the next value
that the dtype has. For Adam a typical step is taken as a third of the rate. It warns where half of the values
would lose that step, and gives a note from a tenth.

**Why it hurts.** bfloat16 has 8 significant bits, so a weight of 0.02 ignores any step below 6e-5, and a norm's
weight of 1 any below 0.002. Lost steps do not add up. The loss still falls, through the weights that are near
zero, but it levels off higher than the same recipe does with float32 weights.

**Known false alarms.** A run that accepts the loss to save memory. Optimizers from outside torch, transformers and
bitsandbytes may round stochastically or carry the remainder, so they get a note at most. It is not checked under
DeepSpeed.

**Fix.** Load the model with `dtype=torch.float32`, and keep `bf16=True` or autocast for speed. Where memory is
short, train a float32 adapter, or use an optimizer with stochastic rounding or Kahan summation.
"""

from trainwreck.detectors.base import TWO_STEPS, Fault, NotChecked, RunView, Severity, detector, lines
from trainwreck.run.measurements.update import Movement, Update

WARNING_SHARE = 0.5
NOTE_SHARE = 0.1
_HALF = ("bfloat16", "float16")


@detector(Update, at="model, optimizer")
def check(run: RunView) -> Fault | None:
    looks = [(event, event.movement) for event in run.events_of(Update) if event.movement]
    if not looks:
        raise NotChecked(
            "It needs two steps, and a gradient for a weight that the optimizer holds.", TWO_STEPS
        )
    predicted = [(moved.too_coarse, event, moved) for event, moved in looks if moved.too_coarse is not None]
    if not predicted:
        return _of_an_unknown_rule(looks)
    # The mildest look, since a rate that is set by hand shows its peak only when it gets there.
    share, _, mildest = min(predicted, key=lambda look: look[0])
    dtype, rate = mildest.dtype, mildest.peak_rate
    if share < NOTE_SHARE:
        return None
    _, hottest, moved = max(reversed(predicted), key=lambda look: look[1].rate)
    message = lines(
        f"The optimizer updates {dtype} weights, and for {share:.0%} of them a typical update is rounded away, even "
        f"at the highest learning rate of {rate:g}.",
        f"Step {hottest.of_step:,}, at a learning rate of {hottest.rate:.3g}, left {moved.unchanged:.0%} of the "
        "values that had a gradient unchanged.",
    )
    evidence = {"dtype": dtype, "too_coarse": share, "peak_rate": rate, "unchanged": moved.unchanged}
    severity: Severity = "warning" if share >= WARNING_SHARE else "note"
    return Fault(
        severity,
        message,
        _fix(dtype),
        looks[0][0].of_step,
        evidence,
        setting="dtype" if dtype in _HALF else "learning_rate",
    )


def _of_an_unknown_rule(looks: list[tuple[Update, Movement]]) -> Fault | None:
    update, best = min(looks, key=lambda look: look[1].unchanged)
    if best.dtype not in _HALF or best.unchanged < WARNING_SHARE or not update.rate:
        return None
    message = lines(
        f"Each step that was looked at left {best.unchanged:.0%} or more of the {best.dtype} weights unchanged.",
        "That is harmless in a warm-up, or if the optimizer rounds stochastically or carries the remainder.",
    )
    evidence = {"dtype": best.dtype, "unchanged": best.unchanged}
    return Fault("note", message, _fix(best.dtype), looks[0][0].of_step, evidence)


def _fix(dtype: str) -> str:
    if dtype not in _HALF:
        return "Raise the learning rate."
    return "Load the model with dtype=torch.float32, and keep bf16=True or autocast for the arithmetic."
