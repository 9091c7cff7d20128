"""**What it checks.** The tensors have the names that `from_pretrained` looks for, with nothing left in them by
`torch.compile`, DistributedDataParallel, FSDP, activation checkpointing or peft.

**Why it hurts.** Loading passes over names that it does not know. The model then has new random weights, or an
adapter that does nothing, with a warning at most.

**Known false alarms.** A file that your own code loads into the same wrapper. With no config beside it, it gets a
note.

**Fix.** Save the unwrapped model. To keep this file, rename its keys.
"""

import re

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.saved.evidence import model_of, tensors_of
from trainwreck.detectors.wording import counted
from trainwreck.run.saved.facts import SavedModel

_UNWRAP = "Save accelerator.unwrap_model(model, keep_torch_compile=False), or remove '{}' from the keys."
_WRAPPERS = {
    r"_orig_mod\.": ("torch.compile", _UNWRAP),
    r"^module\.|(?<=^base_model\.model\.)module\.": ("DistributedDataParallel", _UNWRAP),
    r"_fsdp_wrapped_module\.": ("FSDP", _UNWRAP),
    r"_checkpoint_wrapped_module\.": ("activation checkpointing", _UNWRAP),
}
_IN_AN_ADAPTER = {
    r"(?<=^base_model\.model\.)base_model\.model\.": (
        "a second call of get_peft_model",
        "Wrap the model once. To keep this file, remove one '{}' from each key.",
    ),
    r"(?<=\.lora_[AB]\.)\w+\.(?=weight$)": (
        "saving state_dict() itself",
        "Save with the PeftModel's save_pretrained, or remove '{}' from the keys.",
    ),
}
_IN_A_MODEL = {
    r"^base_model\.model\.|base_layer\.": (
        "a peft adapter that is still inside the model",
        "Save the PeftModel, or save what merge_and_unload() returns.",
    ),
}


@detector(SavedModel, family="checkpoint")
def check(run: RunView) -> Fault | None:
    model, tensors = model_of(run), tensors_of(run)
    own = _IN_AN_ADAPTER if model.is_adapter else _IN_A_MODEL if model.is_transformers else {}
    for pattern, (source, fix) in (_WRAPPERS | own).items():
        if found := [match for tensor in tensors if (match := re.search(pattern, tensor.name))]:
            message = lines(
                f"{len(found):,} of {counted(len(tensors), 'tensor')} have names that from_pretrained will not match.",
                f"'{found[0][0]}' in {found[0].string} comes from {source}.",
            )
            evidence = {"tensors": len(found), "first": found[0].string}
            return Fault("error" if own else "note", message, fix.format(found[0][0]), evidence=evidence)
    return None
