"""**What it checks.** A saved adapter has moved from its start, at which it changes nothing. For LoRA, every `lora_B`
weight is then zero, also under the names that diffusers and kohya give it. AdaLoRA, LoHa, LoKr, VeRA and OFT have
such a weight too, and IA3's vectors start at one.

**Why it hurts.** Such an adapter changes nothing, so the model answers exactly as its base does.

**Known false alarms.** An adapter that is saved before training on purpose. Other kinds of adapter, and LoRA that
starts from other values (PiSSA, LoftQ), cannot be told from trained ones, and the report says so.

**Fix.** Save the model that was trained, after training. Run `trainwreck check` to see whether the adapter moves.
"""

import math
import re

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector
from trainwreck.detectors.saved.evidence import model_of, tensors_of
from trainwreck.detectors.wording import counted, some_of
from trainwreck.run.saved.facts import SavedModel

_STARTS_AT_ONE = "ia3_l"
_IS_PRUNED_TO_ZERO = "lora_E"
# The weight that decides whether its layer does anything, and how its name ends.
_GATES = {
    name: re.compile(rf"(.*)[._](?:{ending})$")
    for name, ending in {
        "lora_B": r"lora_B\.(\w+\.)?weight|lora_embedding_A|lora(_linear_layer)?[._]up\.weight",
        "hada_w2_b": "hada_w2_b",
        "lokr": "lokr_w[12](_[ab])?",
        "vera_lambda_b": "vera_lambda_b",
        "oft_R": r"oft_R\.weight",
        _IS_PRUNED_TO_ZERO: "lora_E",
        _STARTS_AT_ONE: "ia3_l",
    }.items()
}


@detector(SavedModel, family="adapter")
def check(run: RunView) -> Fault | None:
    model = model_of(run)
    if not model.is_adapter and model.pickled:
        raise NotApplicable("It is no adapter.")
    layers, still, kinds = set(), {}, []
    for tensor in tensors_of(run):
        for kind, pattern in _GATES.items():
            if (match := pattern.match(tensor.name)) and math.prod(tensor.shape):
                layer = match[1] if kind == "lokr" else tensor.name  # of whose factors one starts at zero
                layers.add(layer)
                kinds.append(kind)
                if tensor.one if kind == _STARTS_AT_ONE else tensor.zero:
                    still[layer] = tensor.name
    if not layers and not model.is_adapter:
        raise NotApplicable("No adapter's weights are saved.")
    if not layers or not (still or model.adapter_has_usual_start):
        raise NotChecked(
            "This adapter does not start from zero, so its file looks the same before and after training.",
            "Run the script under trainwreck check, which sees whether the adapter moves.",
        )
    kind, evidence = kinds[0], {"zero": len(still), "matrices": len(layers)}
    start = "one" if kind == _STARTS_AT_ONE else "zero"
    if len(still) == len(layers):
        message = f"The adapter does nothing: all {len(still):,} of its {kind} weights are still {start}."
        fix = "Save the trained model, after training. To see whether the adapter moves: trainwreck check train.py"
        return Fault("error", message, fix, evidence=evidence)
    if still and kind != _IS_PRUNED_TO_ZERO:
        message = (
            f"{len(still):,} of {counted(len(layers), f'{kind} weight')} are still {start}: "
            f"{some_of(list(still.values()), 2)}."
        )
        fix = "Those layers never got a gradient. That is expected of idle experts, or of a vision tower on text."
        return Fault("note", message, fix, evidence=evidence)
    return None
