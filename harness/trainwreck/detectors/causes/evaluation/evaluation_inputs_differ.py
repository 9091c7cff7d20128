"""**What it checks.** Images, audio and features reach an evaluation on the scale that they had in training. It
compares the mean and standard deviation of a sample of the model's largest input with those of the training batches,
singly and pooled. A run passes if any of its evaluations agrees.

**Why it hurts.** A transform that normalizes or rescales only one side gives the model inputs that it has never seen.
Training looks well, and the evaluation is near chance.

**Known false alarms.** An evaluation on other data on purpose, and an augmentation that doubles the spread of the
values.

**Fix.** Apply the same rescaling and normalization to both, with the training set's statistics.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.causes.evaluation.evaluations import EVALUATION_EVIDENCE, evaluations
from trainwreck.run.measurements.evaluation import Moments

MIN_VALUES = 256
SPREAD_FACTOR = 1.8
SHIFT = 1.5  # in standard deviations of the training inputs


@detector(*EVALUATION_EVIDENCE, at="evaluation", sure="at-the-end")
def check(run: RunView) -> Fault | None:
    pairs = [
        (event, event.inputs, event.training_inputs)
        for event in evaluations(run)
        if event.inputs and event.training_inputs and event.training_inputs.std
        if min(event.inputs.values, event.training_inputs.values) >= MIN_VALUES and event.source
    ]
    if not pairs:
        raise NotApplicable("No evaluation on floating-point inputs was seen.")
    if not all(_differ(now, trained) for _, now, trained in pairs):
        return None
    event, now, trained = pairs[0]
    message = lines(
        "The evaluation's inputs are on another scale than those of training.",
        f"Their mean and standard deviation are {now.mean:.3g} and {now.std:.3g}, "
        f"against {trained.mean:.3g} and {trained.std:.3g}.",
    )
    fix = "Give the evaluation the same rescaling and normalization as training."
    return Fault("warning", message, fix, event.step, {"evaluation": vars(now), "training": vars(trained)})


def _differ(now: Moments, trained: Moments) -> bool:
    is_as_wide = 1 / SPREAD_FACTOR < now.std / trained.std < SPREAD_FACTOR
    return not is_as_wide or abs(now.mean - trained.mean) > SHIFT * trained.std
