"""**What it checks.** After `merge_and_unload`, each weight is its old value plus the LoRA adapter's change. The
recorder compares the two on the first rows of up to 6 layers. It warns where a quantized weight misses the sum by 15%
of the change or more, and where a float weight keeps under 75% of the change. The script need not train. It also warns
of an adapter that is merged after training, and changes nothing.

**Why it hurts.** The sum is rounded to the weight's own type. An adapter's changes are mostly smaller than a 4-bit
step, and can be smaller than a bf16 one, so they round away and the model goes back towards its base.

**Known false alarms.** It measures weights, and some models bear the rounding well: compare a held-out score before
and after. DoRA, sharded weights and quantizers other than bitsandbytes are not checked.

**Fix.** Merge into dequantized or float32 weights, or leave the adapter unmerged.
"""

from trainwreck.detectors.base import Fault, RunView, detector
from trainwreck.run.measurements.weights import Merge

MAX_QUANTIZED_ERROR = 0.15
MIN_KEPT = 0.75


@detector(
    Merge,
    needs_step=False,
    at="merge",
    follows=("adapter",),
    sure="at-the-end",
    warned="rounding errors|tie_word_embeddings",
)
def check(run: RunView) -> Fault | None:
    merges = run.require(Merge, "No merge of a LoRA adapter was seen.")
    if run.last_step and all(merge.is_zero and merge.step == run.last_step for merge in merges):
        message = "The adapter that was merged after training changes no weight: it is a new, untrained one."
        fix = "Load the trained adapter with PeftModel.from_pretrained. get_peft_model makes a new one."
        return Fault("warning", message, fix, merges[0].step, merges[0].measurements())
    for merge in merges:
        quantized = merge.storage.endswith("-bit")
        if merge.kept >= MIN_KEPT and not (quantized and merge.error >= MAX_QUANTIZED_ERROR):
            continue
        message = (
            f"merge_and_unload rounded the adapter into {merge.storage} weights, so this is not the trained model.\n"
            f"They keep {merge.kept:.0%} of the adapter's change, with an error of {merge.error:.0%} of its size."
        )
        first = "Call dequantize() on the base model" if quantized else "Cast the base model to float32"
        fix = f"{first} before the adapter is loaded and merged, or leave the adapter unmerged."
        return Fault("warning", message, fix, merge.step, merge.measurements())
    return None
