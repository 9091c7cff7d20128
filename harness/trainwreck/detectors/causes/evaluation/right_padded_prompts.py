"""**What it checks.** No prompt that a decoder-only model is given in `generate` ends in padding. The script need not
train.

**Why it hurts.** The next token is predicted at the last position. In a padded row that is a pad token, so every
prompt but the batch's longest gets a reply that it would not get alone, and a sound model scores badly.

**Known false alarms.** A model with its own `generate` loop that finds each row's last real token. Encoder-decoder
models pad on the right, and are not faulted.

**Fix.** Set `tokenizer.padding_side = "left"` before you tokenize prompts for generation.
"""

from trainwreck.detectors.base import Fault, RunView, detector
from trainwreck.detectors.evidence import generate_events
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.generation import Generation


@detector(Generation, needs_step=False, at="tokenizer, generate", warned="right-padding was detected")
def check(run: RunView) -> Fault | None:
    for call in generate_events(run):
        if padded := call.right_padded:
            message = (
                f"In a call of generate, {padded:,} of {counted(call.prompts, 'prompt')} ended in padding.\n"
                "The model continues those from a pad token, so its replies and their scores are not its true ones."
            )
            fix = 'Set tokenizer.padding_side = "left" before you tokenize the prompts.'
            return Fault("error", message, fix, call.step, call.measurements(), setting="padding_side")
    return None
