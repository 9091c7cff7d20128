"""**What it checks.** No weight is NaN or infinite. Every value of every floating-point tensor is read. Of a 4-bit
weight, only the scales are such numbers.

**Why it hurts.** One such weight makes every output NaN, and `generate` then repeats one token or raises an error.
Trainer goes on saving after its loss has turned NaN, and logs that loss as 0.

**Known false alarms.** A buffer that is infinite on purpose. An infinity counts only in a `weight`, a layer's
`bias`, or an adapter.

**Fix.** Go back to the last finite checkpoint, and rerun from it under `trainwreck watch` to find the first NaN.
"""

import re

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.saved.evidence import tensors_of
from trainwreck.detectors.wording import counted, some_of
from trainwreck.run.saved.facts import SavedModel

_TRAINED = re.compile(r"(?<!mask)(?<!masked)(?<!attn)(?<!attention)[._](weight|bias)$|^(weight|bias)$|lora_")


@detector(SavedModel, family="precision")
def check(run: RunView) -> Fault | None:
    tensors = [tensor for tensor in tensors_of(run) if tensor.nan is not None]
    if not tensors:
        raise NotApplicable("No tensor holds floating-point numbers.")
    found = [one for one in tensors if one.nan or (one.infinite and _TRAINED.search(one.name))]
    if not found:
        return None
    overflowed = all(one.infinite and one.dtype == "F16" for one in found)
    message = lines(
        f"NaN or infinite values are in {len(found):,} of {counted(len(tensors), 'tensor')}: "
        f"{some_of([one.name for one in found], 2)}.",
        "They are float16, whose largest value is 65,504, so a cast may have overflowed."
        if overflowed
        else None,
    )
    fix = "Go back to the last finite checkpoint, and rerun from it under trainwreck watch to find the first NaN."
    fix = f"Save in bfloat16 or float32. If that is not finite either: g{fix[1:]}" if overflowed else fix
    return Fault("error", message, fix, evidence={"tensors": len(found), "first": found[0].name})
