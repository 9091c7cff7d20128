"""**What it checks.** A model that knows nothing scores ln(vocabulary) a token, and a pretrained one scores less.
A first loss many times that means that the logits are far too large: the model is sure, and wrong. The
finding names the tensor that holds most of the gradient, and the size of the output head's rows.

**Why it hurts.** Every gradient flows back through the output head, so the head's size multiplies them all.
Clipping hides the norm, and the run spends itself on shrinking the logits and not on the task.

**Known false alarms.** Some checkpoints start high on a new task and recover: mT5 is reported to start near
30, which is under the limit of five times ln(vocabulary). A deliberately wide initialisation is reported.

**Fix.** If the head is tied to the input embeddings, check that the checkpoint was trained so: load it with
`tie_word_embeddings=False` where it has a head of its own. Otherwise check the head's initialisation.
"""

import math

import numpy as np

from trainwreck.detectors.base import PLAIN_LOSS, Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.run import format
from trainwreck.run.records.progress import Layers
from trainwreck.run.records.settings import OutputHead, Settings

TIMES_CHANCE = 5.0
LARGE_ROW_NORM = 4.0  # with hidden values near 1, a row's norm is the spread of its logit


@detector(Settings, Layers, parts=("batches", "sample-loss"), at="model")
def check(run: RunView) -> Fault | None:
    vocabulary, samples = run.settings.get("vocab_size"), run.ranks[0].samples
    over_tokens = samples["flags"] & (format.MEASURED | format.PER_SEQUENCE) == format.MEASURED
    first = samples[over_tokens & (samples["supervised"] > 0)][: format.STEP_SAMPLES]
    first = first[(first["step"] == first["step"][:1]) & np.isfinite(first["loss"])] if len(first) else first
    if not vocabulary:
        raise NotApplicable("The model is not known to predict the tokens of a vocabulary.")
    if not len(first) and (samples["flags"] & format.PER_SEQUENCE).any():
        raise NotApplicable("It judges losses over tokens, and this loss is another kind.")
    if not len(first):
        raise NotChecked("It needs a finite loss over the tokens of a known vocabulary.", PLAIN_LOSS)
    loss, chance, step = float(np.median(first["loss"])), math.log(vocabulary), int(first["step"][0])
    if loss < TIMES_CHANCE * chance:
        return None

    head: OutputHead | None = run.settings.get("output_head")
    tied = head is not None and len(head.names) > 1
    head_line, setting = None, None
    fix = "Check how the output head and the last norm were loaded or initialised."
    if head and head.row_norm >= LARGE_ROW_NORM:
        what = f"is tied to the input embeddings, {head.names[0]}" if tied else f"is {head.names[0]}"
        head_line = (
            f"The output head {what}, whose rows have a norm of {head.row_norm:,.0f}. "
            "That scales every logit, and every gradient that flows back from them."
        )
        if tied:
            setting = "tie_word_embeddings"
            fix = f"Keep the checkpoint's own output head: load with {setting}=False, and do not tie it afterwards."
    gradient_line, gradient = _gradient(run)
    message = lines(
        f"The first loss is {loss:,.0f} per token, {loss / chance:,.0f} times the {chance:.1f} of random guessing: "
        "the logits are far too large.",
        head_line,
        gradient_line,
    )
    evidence = {"loss": loss, "chance_loss": chance, "tied": tied, "head_row_norm": head and head.row_norm}
    return Fault("error", message, fix, step, {**evidence, **gradient}, setting=setting)


def _gradient(run: RunView) -> tuple[str | None, dict[str, object]]:
    for event in run.events_of(Layers):
        total = run.curve("grad_norm").at(event.step)
        if total and event.largest and math.isfinite(total):
            tensor, norm = next(iter(event.largest.items()))
            share = min((float(norm) / total) ** 2, 1)
            line = f"The gradient norm is {total:,.0f}, and that of {tensor} alone is {float(norm):,.0f}."
            return line, {"grad_norm": total, "tensor": tensor, "tensor_share": share}
    return None, {}
