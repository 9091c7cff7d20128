"""**What it checks.** Each tensor holds its whole weight. It reports tensors with no values, FSDP's flat parameters,
and embeddings or LoRA matrices that have only one dimension.

**Why it hurts.** Under ZeRO-3 and FSDP a rank holds a slice of each weight, or an empty placeholder. A plain
`save_pretrained` writes those, with no error.

**Known false alarms.** None known. A few empty buffers are passed over.

**Fix.** Call `trainer.save_model()` on every rank. With ZeRO-3, set `stage3_gather_16bit_weights_on_model_save`, or
run the checkpoint's `zero_to_fp32.py`. With FSDP, save a `FULL_STATE_DICT`.
"""

import math
import re

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.saved.evidence import tensors_of
from trainwreck.detectors.wording import counted
from trainwreck.run.saved.facts import EMBEDDING, OUTPUT_HEAD, SavedModel, SavedTensor

_MATRIX = re.compile(r"lora_[AB]\.(\w+\.)?weight$")


@detector(SavedModel, family="checkpoint")
def check(run: RunView) -> Fault | None:
    tensors = tensors_of(run)
    found = [tensor for tensor in tensors if _is_a_placeholder(tensor)]
    if not found:
        return None
    message = lines(
        f"{len(found):,} of {counted(len(tensors), 'tensor')} are empty or flattened, "
        "as one rank of a sharded model holds them.",
        f"{found[0].name} has the shape {list(found[0].shape)}.",
    )
    fix = (
        "Call trainer.save_model() on every rank. With ZeRO-3, set stage3_gather_16bit_weights_on_model_save, "
        "or run the checkpoint's zero_to_fp32.py. With FSDP, save a FULL_STATE_DICT."
    )
    return Fault("error", message, fix, evidence={"tensors": len(found), "first": found[0].name})


def _is_a_placeholder(tensor: SavedTensor) -> bool:
    is_matrix = any(pattern.search(tensor.name) for pattern in (EMBEDDING, OUTPUT_HEAD, _MATRIX))
    is_empty = not math.prod(tensor.shape) and tensor.name.endswith("weight")
    return is_empty or (is_matrix and len(tensor.shape) < 2) or tensor.name.endswith("flat_param")
