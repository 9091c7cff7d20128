"""**What it checks.** A cross-entropy is given what it expects. The recorder reads the first loss's autograd graph for
probabilities or other squashed values where logits belong, for logits or probabilities where log-probabilities
belong, as in `kl_div`, for a softmax over the samples, for a softmax or a cross-entropy over one class, and for
logits whose class axis was moved by `view` or `reshape`, and not by `permute`.

**Why it hurts.** A second softmax or sigmoid squeezes the scores into 0 to 1, so the loss has a high floor and the
gradient all but vanishes. `nll_loss` of raw logits has no floor at all.

**Known false alarms.** `nll_loss` used on purpose to pick out a probability or a score, as some robust losses do.
Fused and compiled losses are not checked, and nor is a reshape behind which the class axis cannot be followed.

**Fix.** Give `cross_entropy` and `binary_cross_entropy_with_logits` the raw logits.
"""

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, Severity, detector
from trainwreck.run.measurements.update import LossForm, LossOperands

_USE_LOGITS = "Give cross_entropy the raw logits."
_FAULTS = {
    "softmax-twice": (
        "The cross-entropy is given the output of a softmax, and applies a second one.",
        f"Remove the softmax before the loss. {_USE_LOGITS}",
    ),
    "squashed-logits": (
        "The cross-entropy is given the output of a sigmoid or a tanh, so no class can stand out from the others.",
        f"Remove the last activation. {_USE_LOGITS}",
    ),
    "softmax-before-sigmoid": (
        "binary_cross_entropy_with_logits is given the output of a softmax, and applies a sigmoid to it.",
        "Remove the softmax before the loss.",
    ),
    "softmax-of-one": (
        "The loss is given a softmax over one value, which is 1 whatever the model says.",
        "For a single output, use a sigmoid, or binary_cross_entropy_with_logits on the raw logit.",
    ),
    "sigmoid-twice": (
        "binary_cross_entropy_with_logits is given the output of a sigmoid, and applies a second one.",
        "Remove the sigmoid before the loss.",
    ),
    "nll-of-probabilities": ("nll_loss is given probabilities, and expects their logarithms.", _USE_LOGITS),
    "kl-of-probabilities": (
        "kl_div is given probabilities as its input, and expects their logarithms.",
        "Use log_softmax for the student, and softmax only for the target.",
    ),
    "one-class": (
        "The cross-entropy has one logit for each sample, so it is 0 whatever the model says.",
        "Give the head a logit for each class, or use binary_cross_entropy_with_logits.",
    ),
    "softmax-over-samples": (
        "log_softmax runs over dim 0, which is the samples of the batch and not the classes.",
        "Use log_softmax(logits, dim=-1).",
    ),
    "classes-scrambled": (
        "The logits reach the cross-entropy through a view or reshape that moves their class axis.\n"
        "That does not reorder the values, so each label is scored against logits of other positions.",
        "Move the class axis with permute or transpose, and reshape only after that.",
    ),
    "nll-of-logits": (
        "nll_loss is given a linear layer's output, and expects log-probabilities.",
        _USE_LOGITS,
    ),
}


@detector(LossForm, LossOperands, at="loss, forward")
def check(run: RunView) -> Fault | None:
    forms = run.events_of(LossForm)[:1]
    shapes = [event for event in run.events_of(LossOperands)[:1] if event.classes or event.softmax_of_one]
    if not forms and not shapes:
        raise NotApplicable("The loss is no cross-entropy that the recorder can read.")
    faults = [(_wrong_input(criterion), form.step) for form in forms for criterion in form.criteria]
    faults += [(_wrong_axis(event, run), event.step) for event in shapes]
    for reason, step in faults:
        if reason:
            # Such a model still learns the right order of the classes, slowly.
            severity: Severity = "warning" if reason == "squashed-logits" else "error"
            return Fault(severity, *_FAULTS[reason], step, {"reason": reason})
    if any(event.class_axis_unseen for event in shapes):
        raise NotChecked(
            "The logits are reshaped before the loss, and it could not be told which axis holds the classes.",
            "Make sure that permute or transpose moves the class axis, and not view or reshape.",
        )
    return None


def _wrong_axis(operands: LossOperands, run: RunView) -> str | None:
    if operands.softmax_of_one:
        return "softmax-of-one"
    # As one term of several, it may be a contrastive loss on a batch of one.
    if operands.classes == 1 and run.curve("loss").at(operands.step) == 0:
        return "one-class"
    if operands.softmax_over_samples:
        return "softmax-over-samples"
    return "classes-scrambled" if operands.scrambled else None


def _wrong_input(operations: list[str]) -> str | None:
    criterion, source, before, *_ = *operations, "", "", ""
    if criterion == "KlDiv":
        return "kl-of-probabilities" if source.startswith("SoftmaxBackward") else None
    if criterion.startswith("BinaryCrossEntropy"):
        if source.startswith(("SoftmaxBackward", "LogSoftmaxBackward")):
            return "softmax-before-sigmoid"
        return "sigmoid-twice" if source.startswith("SigmoidBackward") else None
    if source.startswith("LogSoftmaxBackward"):
        if before.startswith(("SigmoidBackward", "TanhBackward")):
            return "squashed-logits"
        return "softmax-twice" if before.startswith("SoftmaxBackward") else None
    if source.startswith("SoftmaxBackward"):
        return "nll-of-probabilities"
    return "nll-of-logits" if source.startswith(("AddmmBackward", "MmBackward")) else None
