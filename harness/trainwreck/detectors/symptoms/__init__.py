"""Detectors that read the curves, from a log or a recording alike."""

from trainwreck.detectors.base import detectors_in

SYMPTOMS = detectors_in(
    __name__,
    "nonfinite",
    "zero_loss",
    "spike",
    "divergence",
    "no_learning",
    "exploding_grad",
    "overfit",
    "zero_lr",
)
# Each states what a recording measured. Many causes give that measurement, so it names none.
MEASURED_SYMPTOMS = detectors_in(__name__, "targets_unrelated", "outputs_collapsed", "method_replaced")
