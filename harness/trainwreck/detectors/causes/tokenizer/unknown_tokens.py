"""**What it checks.** The tokenizer can spell the data: few input tokens are its unknown token, and few of the
replies that the model is taught to write hold it.

**Why it hurts.** Every word that becomes the unknown token is lost before the model sees it. It is also easy to
predict, so the loss can look good. The usual cause is a tokenizer made for another language or script.

**Known false alarms.** A small word-level vocabulary that leaves out rare words on purpose. A moderate share
gets a note. It cannot tell where the unknown token is also the pad token or EOS.

**Fix.** Use a model whose tokenizer covers the text, or add the missing tokens and train their embeddings.
"""

from trainwreck.detectors.base import Fault, RunView, detector
from trainwreck.detectors.label_counts import input_events, require_tokenizer
from trainwreck.run.measurements.data import Labels
from trainwreck.run.records.settings import Settings

MIN_TOKENS = 16
NOTE_SHARE, WARNING_SHARE = 0.05, 0.25
MIN_REPLIES = 6
NOTE_REPLIES, WARNING_REPLIES = 0.05, 0.2


@detector(Settings, Labels, at="tokenizer")
def check(run: RunView) -> Fault | None:
    events = input_events(run)
    require_tokenizer(run)
    unknown, tokens = sum(event.unknown_tokens for event in events), sum(event.tokens for event in events)
    if unknown < max(MIN_TOKENS, NOTE_SHARE * tokens):
        return _in_targets(events)
    share = unknown / tokens
    message = f"{share:.0%} of the {tokens:,} input tokens checked are the tokenizer's unknown token."
    fix = "Decode a row to see what is lost. Then use a tokenizer that covers this text, or add the missing tokens."
    step = next(event.step for event in events if event.unknown_tokens)
    return Fault("warning" if share >= WARNING_SHARE else "note", message, fix, step, {"share": share})


def _in_targets(events: list[Labels]) -> Fault | None:
    """One missing symbol spoils a whole reply. In plain text it is one word among hundreds."""
    events = [event for event in events if event.generative and event.prompted == event.taught_rows]
    spoiled, replies = sum(event.unknown_targets for event in events), sum(e.taught_rows for e in events)
    if spoiled < max(MIN_REPLIES, NOTE_REPLIES * replies):
        return None
    share = spoiled / replies
    message = (
        f"{share:.0%} of the {replies:,} targets checked hold the tokenizer's unknown token.\n"
        "The model learns to write that in place of a symbol that the vocabulary lacks, and decoding drops it."
    )
    fix = "Decode a few labels to see what is lost. Add those tokens to the tokenizer, and resize the embeddings."
    step = next(event.step for event in events if event.unknown_targets)
    return Fault("warning" if share >= WARNING_REPLIES else "note", message, fix, step, {"share": share})
