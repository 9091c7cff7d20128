"""**What it checks.** A frozen output head can write each special token among the targets. It cannot where the
token's row is almost another token's row, the mean of all rows, or zero. Such rows belong to tokens that were
added after pretraining, or reserved and never used.

**Why it hurts.** An adapter moves only the hidden state, and no hidden state makes such a token stand out. If it
ends the turn, the model never stops, or writes a rare token in its place.

**Known false alarms.** A token that is in the targets but need never be generated, such as the one that opens a
turn. New rows that were drawn at random are not recognised.

**Fix.** Train those rows, with `modules_to_save` or `trainable_token_indices`, or end the rows with the EOS that
the base model was pretrained on.
"""

from dataclasses import asdict

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.wording import quoted
from trainwreck.run.measurements.data import OutputRow, OutputRows

MAX_DISTANCE = 0.1  # as a share of a usual row's distance from the mean

_LIKE = {"to_nearest": "another token's", "to_mean": "the mean of all rows", "to_zero": "zero"}


@detector(OutputRows, at="adapter, model")
def check(run: RunView) -> Fault | None:
    for event in run.require(OutputRows, "The model is not taught to write text."):
        tokens = [token for token in event.tokens if getattr(token, _closest(token)) < MAX_DISTANCE]
        if not tokens:
            continue
        head, ids = event.module, [token.id for token in tokens]
        names = [f"{quoted(t.name)} (id {t.id})" if t.name else f"token {t.id}" for t in tokens]
        message = lines(
            f"The model is asked to write {', '.join(names)}, which pretraining never taught it.",
            f"The embedding of {names[0]} in {head} is almost {_LIKE[_closest(tokens[0])]}, and {head} is frozen.",
        )
        fix = (
            f"Train those rows: modules_to_save=['{head}'] or trainable_token_indices={{'{head}': {ids}}} in "
            "LoraConfig. Or use only tokens that the base model knows."
        )
        return Fault(
            "error",
            message,
            fix,
            event.step,
            {"module": head, "tokens": list(map(asdict, tokens))},
            setting="modules_to_save",
        )
    return None


def _closest(token: OutputRow) -> str:
    return min(_LIKE, key=lambda name: getattr(token, name))
