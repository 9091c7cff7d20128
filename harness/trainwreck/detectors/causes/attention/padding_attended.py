"""**What it checks.** Text cannot attend to padding: the attention mask hides every run of the pad token that
stands before the text or, for an encoder, after it. Padding on the right of a causal model's text does no harm.
It judges the models of transformers, since a model of your own may build its mask from the ids.

**Why it hurts.** The output for a row then depends on how much it was padded, and so on the other rows of its
batch. A prompt that is served alone has no padding, which is an input that the model was not trained on.

**Known false alarms.** A model that was pretrained on padded rows with no mask, and one that makes the mask
from the pad token by itself, as XLM does.

**Fix.** Pass the `attention_mask` that the tokenizer returns, and pad the mask with 0.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.label_counts import input_events
from trainwreck.run.measurements.data import Labels

MIN_TOKENS = 8
WARNING_SHARE = 0.05


@detector(Labels, at="forward", warned="passing in an `attention_mask`")
def check(run: RunView) -> Fault | None:
    events = input_events(run)
    if not events[0].library_model:
        raise NotApplicable("The model is not one of transformers', and may mask padding by itself.")
    padding, tokens = sum(event.unmasked_padding for event in events), sum(event.tokens for event in events)
    if padding < max(MIN_TOKENS, WARNING_SHARE * tokens):
        return None
    message = lines(
        f"The text can attend to padding: {padding:,} of the {tokens:,} unmasked tokens checked are the pad token.",
        "The model gets no attention_mask, or one that is 1 on the padding.",
    )
    fix = "Pass the tokenizer's attention_mask to the model, with 0 on every pad token."
    step = next(event.step for event in events if event.unmasked_padding)
    return Fault("warning", message, fix, step, {"padding": padding, "tokens": tokens})
