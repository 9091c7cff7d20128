"""**What it checks.** What a step sends into its backward passes adds up to the mean loss of its tokens or samples,
which the recorder measures for itself. It reports a sum that is too large or too small by just the number of
micro-batches or ranks, at every step that it looks at. Any other factor is taken as meant, and so is a sum over
several passes on one batch, as in adversarial training.

**Why it hurts.** The logged loss and the gradient norm are off by that factor, so runs cannot be compared and
clipping bites at another point. With SGD the learning rate is off by it too. Adam cancels most of it.

**Known false alarms.** A loop that adds up several tasks' losses with a backward pass for each. One that sums its
micro-batches and divides the gradients afterwards passes, unless clipping or a loss scale hides that division.

**Fix.** Divide once. Trainer skips its own division for any model whose `forward` takes `**kwargs`, and expects the
loss to be divided by `num_items_in_batch`. Where the head or your `compute_loss` ignores that, set
`trainer.loss_is_scaled_for_ga = False`, or before transformers 5.19 `trainer.model_accepts_loss_kwargs = False`. That
averages the micro-batches' means, and so weighs short samples more. `accelerator.backward` and DeepSpeed divide by
themselves.
"""

from collections.abc import Sequence
from statistics import fmean

from trainwreck.detectors.base import PLAIN_LOSS, Fault, NotChecked, RunView, detector, lines
from trainwreck.detectors.causes.gradient.gradient_mismatch import followed_gradients
from trainwreck.detectors.evidence import by_whole_step
from trainwreck.run.measurements.update import LossScale
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.gradients import GradientSample
from trainwreck.run.records.settings import Settings

TOLERANCE = 0.04
EXACT = 0.005

Look = Sequence[LossScale]  # one step, on each rank


@detector(
    Batch,
    Settings,
    LossScale,
    GradientSample,
    parts=("batches", "sample-loss"),
    at="loss, trainer, backward",
    replaced="loss|cross_entropy|training_step",
)
def check(run: RunView) -> Fault | None:
    looks = whole_steps(run)
    step, first = next(iter(looks.items()))
    passes, ranks = first[0].passes, run.settings["world_size"]
    factors = {float(passes): "not divided by", 1 / passes: "divided twice by"}
    if "trainer" in run.settings:  # A plain loop may sum its ranks' gradients, or average them.
        factors.setdefault(float(passes * ranks), "not divided by")
    matching = [f for f in factors if f != 1 and all(_is_scaled_by(look, f) for look in looks.values())]
    if not matching or all(_is_one_batch(run, one) for one in looks):
        return None

    factor = matching[0]
    later_factors = () if "trainer" in run.settings else (one.factor for one in followed_gradients(run))
    if any(abs(later * factor - 1) < EXACT for later in later_factors):
        return None  # the loop divides the gradients themselves
    counts = [f"the {passes:,} micro-batches of a step"] if passes > 1 else []
    counts += [f"the {ranks:,} ranks"] if factor > passes else []
    applied, mean = fmean(rank.applied for rank in first), _mean(first)
    message = lines(
        f"The loss of step {step:,} was {applied:.4g}, but the model's mean loss on that batch was {mean:.4g}.",
        f"It is {factors[factor]} {' and '.join(counts)}, so the loss and the gradient are "
        f"{max(factor, 1 / factor):g} times too {'large' if factor > 1 else 'small'}.",
    )
    evidence = {"factor": factor, "micro_batches": passes, "loss": applied, "mean_loss": mean}
    return Fault("warning", message, _fix(run, factor), step, evidence)


def whole_steps(run: RunView) -> dict[int, Look]:
    """The steps that every rank measured, less the short ones at the end of an epoch."""
    complete = by_whole_step(run.events_of(LossScale), run.settings["world_size"])
    if not complete:
        raise NotChecked("The loss of each token or sample could not be measured.", PLAIN_LOSS)
    passes = max(look[0].passes for look in complete.values())
    return {step: look for step, look in complete.items() if look[0].passes == passes}


def _is_one_batch(run: RunView, step: int) -> bool:
    """As in adversarial training, whose passes are the terms of one loss."""
    passes = [one for one in run.on_first_rank(Batch) if one.phase == "train" and one.step == step]
    targets = [(one.fingerprints or {}).get("targets") or one.digest for one in passes]
    return (
        len(passes) > 1
        and passes[0].shape[0] > 1
        and bool(targets[0])
        and all(one == targets[0] for one in targets)
    )


def _mean(look: Look) -> float:
    return fmean([rank.mean for rank in look], [rank.items for rank in look])


def _is_scaled_by(look: Look, factor: float) -> bool:
    applied = fmean(rank.applied for rank in look)
    means = (_mean(look), fmean(rank.mean for rank in look), fmean(rank.mean_of_passes for rank in look))
    return any(abs(applied / mean / factor - 1) <= TOLERANCE for mean in means)


def _fix(run: RunView, factor: float) -> str:
    if factor < 1:
        return (
            "Remove your own division: Trainer, accelerator.backward and DeepSpeed already divide the loss."
        )
    if "trainer" in run.settings:
        renamed = " (from transformers 5.19, loss_is_scaled_for_ga = False)" * (
            run.settings["world_size"] == 1
        )
        return (
            "Divide the summed loss by num_items_in_batch. Where every sample has equally many labels, it is enough "
            f"to set trainer.model_accepts_loss_kwargs = False{renamed}."
        )
    return "Divide each micro-batch's loss by the number of accumulation steps before backward()."
