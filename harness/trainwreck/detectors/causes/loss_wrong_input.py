"""# loss-wrong-input

**What it checks.** A cross-entropy is given what it expects. The recorder reads the first loss's autograd graph for
probabilities where logits belong, and for logits where log-probabilities belong.

**Why it hurts.** A second softmax or sigmoid squeezes the scores into 0 to 1, so the loss has a high floor and the
gradient all but vanishes. `nll_loss` of raw logits has no floor at all.

**Known false alarms.** `nll_loss` used on purpose to pick out a probability or a score, as some robust losses do.
Fused and compiled losses are not checked.

**Fix.** Give `cross_entropy` and `binary_cross_entropy_with_logits` the raw logits.
"""

from trainwreck.detectors.base import Detector, Fault, NotApplicable
from trainwreck.run.events.progress import Step
from trainwreck.run.events.update import LossForm
from trainwreck.run.model import Run

_USE_LOGITS = "Give cross_entropy the raw logits."
_FAULTS = {
    "softmax-twice": (
        "The cross-entropy is given the output of a softmax, and applies a second one.",
        f"Remove the softmax before the loss. {_USE_LOGITS}",
    ),
    "sigmoid-twice": (
        "binary_cross_entropy_with_logits is given the output of a sigmoid, and applies a second one.",
        "Remove the sigmoid before the loss.",
    ),
    "nll-of-probabilities": ("nll_loss is given probabilities, and expects their logarithms.", _USE_LOGITS),
    "nll-of-logits": (
        "nll_loss is given a linear layer's output, and expects log-probabilities.",
        _USE_LOGITS,
    ),
}


def check(run: Run) -> Fault | None:
    events = run.events_of(LossForm)
    if not events:
        raise NotApplicable("The loss is no cross-entropy that the recorder can read.")
    fault = next(filter(None, map(_wrong_input, events[0].criteria)), None)
    if fault is None:
        return None
    return Fault("error", *_FAULTS[fault], events[0].step, evidence={"reason": fault})


def _wrong_input(operations: list[str]) -> str | None:
    criterion, source, before, *_ = *operations, "", "", ""
    if criterion.startswith("BinaryCrossEntropy"):
        return "sigmoid-twice" if source.startswith("SigmoidBackward") else None
    if source.startswith("LogSoftmaxBackward"):
        return "softmax-twice" if before.startswith("SoftmaxBackward") else None
    if source.startswith("SoftmaxBackward"):
        return "nll-of-probabilities"
    return "nll-of-logits" if source.startswith(("AddmmBackward", "MmBackward")) else None


DETECTOR = Detector("loss-wrong-input", check, __doc__, family="loss", needs=(Step, LossForm))
