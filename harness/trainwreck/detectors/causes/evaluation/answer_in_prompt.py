"""**What it checks.** Where a decoder-only model's `generate` is given `labels`, as `Seq2SeqTrainer` does with
`predict_with_generate`, the prompts do not already hold those labels.

**Why it hurts.** The rows are laid out for training, with the answer after the question. `generate` returns its prompt,
answer included, so BLEU, ROUGE and exact match are high even for an untrained model.

**Known false alarms.** A script that passes `labels` and scores only the new tokens against something else. Without
`labels`, an answer in a prompt is not seen.

**Fix.** Give the evaluation rows the question alone as `input_ids`, and cut the prompt off each output.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector
from trainwreck.detectors.evidence import generate_events
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.generation import Generation


@detector(Generation, needs_step=False, at="arguments, generate")
def check(run: RunView) -> Fault | None:
    calls = [call for call in generate_events(run) if call.longer_references is not None]
    if not calls:
        raise NotApplicable("No call of generate was given labels.")
    for call in calls:
        held, prompts = call.hold_answer or 0, call.prompts
        if 2 * held >= prompts:
            message = (
                f"In a call of generate, {held:,} of {counted(prompts, 'prompt')} already held the reference answer.\n"
                "The output repeats the prompt, so a score of it does not measure the model."
            )
            fix = "Generate from the question alone, and cut the prompt off the output before you score it."
            return Fault("warning", message, fix, call.step, call.measurements())
    return None
