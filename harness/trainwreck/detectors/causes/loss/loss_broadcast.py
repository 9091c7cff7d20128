"""**What it checks.** Each prediction is compared with its own target. The recorder reads the shapes in the first
loss's autograd graph, so a formula of your own counts as much as `mse_loss`.

**Why it hurts.** Predictions of shape `(N, 1)` and targets of shape `(N,)` broadcast to `(N, N)`. Every prediction is
then pulled towards every target, and the model learns their mean. The loss still falls at first.

**Known false alarms.** One prediction that is meant to meet several targets, where their number happens to equal the
batch size.

**Fix.** Give both the same shape, with `prediction.squeeze(-1)` or `target.unsqueeze(-1)`.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.run.measurements.update import LossOperands


@detector(LossOperands, at="loss, forward", warned="Using a target size")
def check(run: RunView) -> Fault | None:
    event = run.first(LossOperands, "No loss with an autograd graph was seen.")
    if event.broadcast is None:
        return None
    prediction, result = tuple(event.broadcast.prediction), tuple(event.broadcast.result)
    samples, rest = result[0], result[2:]
    target = (samples, *rest) if len(prediction) == len(result) else (samples, 1, *rest)
    message = lines(
        f"The loss broadcasts predictions of shape {prediction} and targets of shape {target} to {result}.",
        f"So each prediction is scored against all {samples} targets of the batch, and the model learns their mean.",
    )
    fix = "Give both the same shape before the loss, with squeeze or unsqueeze."
    evidence = {"prediction": list(prediction), "target": list(target)}
    return Fault("error", message, fix, event.step, evidence)
