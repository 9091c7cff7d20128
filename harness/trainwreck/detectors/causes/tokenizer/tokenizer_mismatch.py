"""**What it checks.** A Trainer's tokenizer is the one that its model was pretrained with. Where the two were loaded
under different names, it compares the vocabulary with the model's own `tokenizer.json`, if that is on disk. Otherwise
it reports a tokenizer that is over 3% smaller than the embedding matrix. It also reports trained weights that
are loaded again and then fed far more unknown tokens than they ever were before.

**Why it hurts.** Each id picks the embedding of some other token. Nothing fails, and the model learns as slowly as a
new one.

**Known false alarms.** A new vocabulary that is trained into a pretrained model on purpose.

**Fix.** Load the tokenizer and the model from the same checkpoint, and override none of the tokenizer's saved settings.
"""

from trainwreck.detectors.base import Fault, NotChecked, RunView, detector, lines
from trainwreck.run.measurements.data import Labels
from trainwreck.run.measurements.evaluation import LaterTokens
from trainwreck.run.measurements.targets import ForeignTokenizer

MOSTLY = 0.5
MIN_UNKNOWN, UNKNOWN_SHARE, TIMES_AS_MANY = 16, 0.05, 10
ROUNDED_TO = 64  # such a size may have been chosen for speed, and not for a tokenizer
PADDING = 0.03  # many models have a few more embeddings than tokens


@detector(ForeignTokenizer, Labels, LaterTokens, at="tokenizer, model")
def check(run: RunView) -> Fault | None:
    reloaded = [one for one in run.events_of(LaterTokens) if one.reloaded]
    if reloaded and ((fault := _changed_on_reload(run, reloaded)) or not run.events_of(ForeignTokenizer)):
        return fault
    found = run.first(ForeignTokenizer, "No tokenizer was seen to come from another checkpoint.")
    if found.agreement is not None:
        if found.agreement >= MOSTLY:
            return None
        detail = f"Only {found.agreement:.0%} of its ids mean the same token as in the model's own tokenizer."
    elif found.tokens < (1 - PADDING) * found.embeddings and found.embeddings % ROUNDED_TO:
        detail = f"It has {found.tokens:,} tokens, and the model was trained with {found.embeddings:,}."
    else:
        raise NotChecked(
            "The tokenizer is from another checkpoint, and the model's own is not on disk to compare it with.",
            "Load both under the same name.",
        )
    message = lines("The tokenizer is from another checkpoint than the model, and does not match it.", detail)
    fix = "Pass the same name to AutoTokenizer.from_pretrained and to the model's from_pretrained."
    return Fault("warning", message, fix, found.step, found.measurements())


def _changed_on_reload(run: RunView, reloaded: list[LaterTokens]) -> Fault | None:
    unknown, tokens = sum(one.unknown for one in reloaded), sum(one.tokens for one in reloaded)
    earlier = [(one.unknown_tokens, one.tokens) for one in run.events_of(Labels)]
    earlier += [(one.unknown, one.tokens) for one in run.events_of(LaterTokens) if not one.reloaded]
    before = max((count / total for count, total in earlier if total), default=1.0)
    if unknown < max(MIN_UNKNOWN, UNKNOWN_SHARE * tokens, TIMES_AS_MANY * before * tokens):
        return None
    message = lines(
        f"The trained weights were loaded again, and {unknown / tokens:.0%} of the tokens that they got are unknown.",
        f"In training and evaluation, at most {before:.0%} were. So the text is now tokenized in another way.",
    )
    fix = "Load the saved tokenizer with no argument of your own, such as do_lower_case."
    return Fault(
        "warning",
        message,
        fix,
        reloaded[0].step,
        {"unknown": unknown / tokens, "before": before},
        at="evaluation",
    )
