"""**What it checks.** Trainer's `greater_is_better` suits the name in `metric_for_best_model`: false for an error such
as `wer`, `perplexity` or `rmse`, and true for a score such as `accuracy` or `f1`. Other names are not checked.

**Why it hurts.** Trainer takes greater to be better for every name that does not end in `loss`. It then loads the worst
checkpoint at the end, may delete the best, and stops early while the model improves.

**Known false alarms.** A metric that has an error's name and was negated, without `neg` in the name.

**Fix.** Set `greater_is_better` yourself.
"""

import re

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector
from trainwreck.run.measurements.weights import CheckpointChoice

_ERROR = re.compile(r"\b(loss|wer|cer|ter|perplexity|ppl|mse|rmse|mae|mape|error|fid|nll)\b")
_SCORE = re.compile(r"\b(accuracy|acc|f1|bleu|sacrebleu|rouge[12l]|auc|precision|recall)\b")
_NEGATION = re.compile(r"\b(neg|negative|minus|inv|inverse|reduction)\b")


@detector(CheckpointChoice, needs_step=False, at="arguments")
def check(run: RunView) -> Fault | None:
    event = run.first(CheckpointChoice, "No Trainer picks a best checkpoint.")
    metric, greater = event.metric, event.greater_is_better
    words = metric.lower().replace("_", " ")
    is_error, is_score = bool(_ERROR.search(words)), bool(_SCORE.search(words))
    if is_error == is_score or _NEGATION.search(words):
        raise NotApplicable("The metric's name does not say which way is better.")
    if greater == is_score:
        return None
    kept = "highest" if greater else "lowest"
    message = f"Trainer will keep the worst checkpoint as the best: it takes the {kept} {metric}."
    fix = f"Set greater_is_better={is_score} in the training arguments."
    return Fault("warning", message, fix, event.step, event.measurements(), setting="greater_is_better")
