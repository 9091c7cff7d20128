"""**What it checks.** The model is prompted as it was trained. The recorder learns the tokens that every training text
starts with, and those that every masked prompt ends with. It looks for them in the prompts of `generate` and in the
inputs of an evaluation. It also reports prompts that begin with a special token that training never had.

**Why it hurts.** What a model learns in fine-tuning is tied to its chat template or task prefix. Without that it
behaves much like the base model, however low the loss was.

**Known false alarms.** A test of the model on other prompts, where none has the training format. Few-shot prompts
pass. Plain texts that only share their first few words get a note.

**Fix.** Build the prompts with the code that built the training texts, such as `apply_chat_template(...,
add_generation_prompt=True)`.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.wording import counted, quoted
from trainwreck.run.measurements.evaluation import PromptFormat
from trainwreck.run.records.progress import KeptBatch

LONG_FRAME = 8  # tokens, which texts do not share by chance


@detector(PromptFormat, KeptBatch, needs_step=False, sure="at-the-end")
def check(run: RunView) -> Fault | None:
    events = run.require(PromptFormat, "No prompt was seen after training on texts with a common format.")
    for source in ("generate", "evaluation"):
        seen = [event for event in events if event.source == source]
        if seen and all(event.lacking == event.prompts for event in seen):
            return _fault(seen[0], run)
    return None


def _fault(event: PromptFormat, run: RunView) -> Fault:
    text = event.frame or (run.batches.decode(event.frame_ids) if event.frame_ids else None)
    frame = quoted(text) if text else f"the same {counted(event.frame_tokens, 'token')}"
    if event.part == "added":
        opening = frame if text else "a special token"
        message = f"Every later prompt begins with {opening}, which no sampled training text holds."
        fix = "Train with the same chat template: give the rows as messages. Or prompt the model as it was trained."
        is_a_template = event.prompted  # plain text may be meant to teach a chat model facts, and no answers
    else:
        later = "The prompts of generate" if event.source == "generate" else "The evaluation's inputs"
        learned = "text starts" if event.part == "start" else "prompt ends"
        message = lines(
            f"{later} lack the format that the model was trained on.",
            f"Every training {learned} with {frame}, and they do not.",
        )
        fix = (
            "Build them as in training: with its prefix, "
            "or with apply_chat_template(..., add_generation_prompt=True)."
        )
        is_a_template = event.lacks_special or event.prompted or event.frame_tokens >= LONG_FRAME
    evidence = {"part": event.part, "frame": text}
    return Fault("warning" if is_a_template else "note", message, fix, event.step, evidence, at=event.source)
