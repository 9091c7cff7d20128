"""**What it checks.** `generate` gets the same logits through its key-value cache as one forward pass over the same
text gives. The recorder compares them for the first tokens of one reply, once in training mode and once in eval mode.

**Why it hurts.** Training never uses the cache, so the loss looks right while every reply goes wrong after its first
token. A replaced attention or position method may ignore the cache. In some releases of transformers, gradient
checkpointing in training mode switches the cache off inside the layers, while `generate` feeds one token at a time.

**Known false alarms.** A model whose cache drops old tokens on purpose. Beam search, static caches, encoder-decoders
and prompts with images are not checked.

**Fix.** Call `model.eval()` before `generate`. If that does not help, pass `use_cache=False`.
"""

from trainwreck.detectors.base import Fault, NotChecked, RunView, detector, lines
from trainwreck.run.measurements.agreement import GenerationCache

MAX_ERROR = 0.2
NOISE_FACTOR = 4


@detector(
    GenerationCache,
    needs_step=False,
    at="generate",
    warned="incompatible with gradient checkpointing",
    replaced="forward|attention|cache|rotary|prepare_inputs",
)
def check(run: RunView) -> Fault | None:
    probes = run.require(GenerationCache, "No call of generate with a key-value cache was seen.")
    probe = next(
        (one for one in probes if one.later_token > max(MAX_ERROR, NOISE_FACTOR * one.first_token)), None
    )
    if probe is None:
        if all(NOISE_FACTOR * one.first_token > 1 for one in probes):
            raise NotChecked(
                "Even without the cache, generate's logits differ from a plain forward pass.",
                "Call generate in eval mode.",
            )
        return None
    if probe.training and probe.checkpointing:
        why = "The model is in training mode with gradient checkpointing, which can switch the key-value cache off."
        fix, setting = "Call model.eval() before generate.", None
    else:
        why = "The key-value cache, or the positions that go with it, is wrong."
        fix, setting = "Pass use_cache=False to generate, or repair the cache.", "use_cache"
    message = lines(
        "After its first token, generate gets other logits than a forward pass over the same text gives.",
        f"They differ by {probe.later_token:.0%} of their size, and by {probe.first_token:.0%} at the first token.",
        why,
    )
    return Fault("warning", message, fix, probe.step, probe.measurements(), setting=setting)
