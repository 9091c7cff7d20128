"""**What it checks.** `generate` has room for the answers. It warns where most replies of a call run to the length
limit, and either most of the call's `labels` are longer than that, or nobody set a limit and most training targets are
longer. Replies that run to the default limit are otherwise a note.

**Why it hurts.** The default limit is about 20 tokens. BLEU and ROUGE then stay low however well the model is trained.

**Known false alarms.** A short limit that is meant to keep evaluation quick.

**Fix.** Pass `max_new_tokens` to `generate`, or set `generation_max_length` for `Seq2SeqTrainer`.
"""

import numpy as np

from trainwreck.detectors.base import Fault, RunView, detector, gravest, lines
from trainwreck.detectors.evidence import generate_events
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.generation import Generation

RECENT_SAMPLES = 1024


@detector(Generation, needs_step=False, at="generate", warned="default `max_length`")
def check(run: RunView) -> Fault | None:
    return gravest(_fault(run, call) for call in generate_events(run))


def _fault(run: RunView, call: Generation) -> Fault | None:
    if 2 * call.cut < call.replies or call.hold_answer:
        return None
    supervised = run.ranks[0].samples["supervised"][-RECENT_SAMPLES:]
    usual = int(np.median(supervised)) if len(supervised) else 0
    proof = None
    if call.longer_references is not None:
        if 2 * call.longer_references >= call.prompts:
            proof = f"{call.longer_references:,} of {call.prompts:,} references are longer than that."
    elif call.default_limit and usual > call.new_tokens:
        proof = f"The usual training target has {usual:,} tokens."
    if not proof and not call.default_limit:
        return None
    limit = "the default length limit" if call.default_limit else "its length limit"
    message = lines(
        f"generate cut off {call.cut:,} of {call.replies:,} replies at {limit}, "
        f"after {counted(call.new_tokens, 'token')}.",
        proof,
    )
    fix = "Pass a larger max_new_tokens to generate, or set generation_max_length for Seq2SeqTrainer."
    return Fault(
        "warning" if proof else "note", message, fix, call.step, call.measurements(), setting="max_new_tokens"
    )
