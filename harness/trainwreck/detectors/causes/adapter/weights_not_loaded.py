"""**What it checks.** After a load, the model holds the values that are in the file. The script need not train.

- After `resume_from_checkpoint` and `load_best_model_at_end`, every trained parameter is found in the checkpoint.
- So it is in a plain loop that restores its optimizer from a file which also holds weights.
- After `from_pretrained`, `PeftModel.from_pretrained`, `load_adapter` and `load_state_dict(strict=False)`, no parameter
  differs from the tensor of its name, or is left unfilled while the file has it under another name.
- A LoRA adapter that is loaded or used for inference is not still at its initial zero.

A few values at two corners of each tensor are compared, which finds it after it was renamed, cast, transposed, fused or
split. A change that touches neither corner is missed. Of a pickled file, an adapter from the Hub, or a model that is
sharded, offloaded or quantized, only the names are compared, and a Trainer's checkpoint is then not checked.

**Why it hurts.** These loaders pass over a name that does not match, and the parameter keeps the value that it had.
An adapter then does nothing, a new layer is random, and a resumed run has lost what those weights had learned.
Trainer does this to its own checkpoints where `save_pretrained` renames or splits tensors, as it does for the experts
of a mixture.

**Known false alarms.** Loading an adapter into only a part of a model, or an untrained one, on purpose. Replacing
layers by new ones of the same size. A new head on a pretrained body is no alarm, and nor is a failed load that the
script makes up for.

**Fix.** Load the model from the checkpoint with `from_pretrained`, before you resume and after
`load_best_model_at_end`. Load an adapter onto a plain base model of the class that it was trained on. Save from the
unwrapped model, so that no name has `module.` or `_orig_mod.` in it, and merge an adapter before saving the whole
model.
"""

from trainwreck.detectors.base import Family, Fault, Location, NotChecked, RunView, detector, gravest, lines
from trainwreck.run.measurements.weights import Load

MOST = 0.5
_WRAPPED_TWICE = "base_model.model.base_model.model."
_OF_TRAINER = ("resume", "best-checkpoint")
_WHEN = {
    "resume": "The run resumed, but ",
    "plain-resume": "The optimizer's state was restored, but ",
    "best-checkpoint": "Trainer loaded its best checkpoint, but ",
}


@detector(
    Load,
    needs_step=False,
    at="load, model",
    follows=("checkpoint",),
    warned="newly initialized|were not used when|missing adapter keys|MISSING|missing keys in the checkpoint",
)
def check(run: RunView) -> Fault | None:
    loads = run.require(Load, "No weights were seen being loaded.")
    standing = [
        load
        for index, load in enumerate(loads)
        if _lost(load) and not any(_makes_up_for(later, load) for later in loads[index + 1 :])
    ]
    faults = [*map(_unfilled, standing), *(_inert(load) for load in loads if load.inert and not _lost(load))]
    if fault := gravest(faults):
        return fault
    for load in loads:
        if load.loader in _OF_TRAINER and (load.values is None or load.values.unseen):
            raise NotChecked(
                "The weights could not be compared with the checkpoint: they are sharded or offloaded, "
                "or it does not hold them as safetensors.",
                "Resume for a step on one device, from a checkpoint that has model.safetensors.",
            )
    return None


def _unfilled(load: Load) -> Fault:
    lost = _lost(load)
    # A state dict's names are also those of its buffers, which are not compared by value.
    by_value = load.values.compared if load.values and not _lost_by_name(load) else None
    expected = load.tensors or by_value or load.offered or lost
    location = Location(load.file, load.line, load.text, True) if load.file and load.line else None
    evidence = load.measurements() | {"lost": lost, "expected": expected, "number": load.model}
    message = _message(load, lost, expected)
    is_only_a_head = load.values and load.values.like_a_new_head and not load.values.different
    if is_only_a_head and load.loader in ("pretrained", "state_dict") and not _lost_by_name(load):
        message = lines(message, "That is as it should be if this is a new head.")
        return Fault("note", message, _fix(load), load.step, evidence, location=location)
    at = "trainer" if load.loader in _OF_TRAINER else ""
    family: Family = "adapter" if _is_of_an_adapter(load) else "checkpoint"
    return Fault("error", message, _fix(load), load.step, evidence, at=at, family=family, location=location)


def _is_of_an_adapter(load: Load) -> bool:
    return load.loader == "adapter" or "lora_" in (load.in_model or "")


def _inert(load: Load) -> Fault:
    message = "The adapter that was loaded does nothing: every lora_B weight is still zero."
    fix = "Save the adapter after training, from the model that was trained, and load that folder."
    if load.at_generate:
        message = lines(
            "generate uses an adapter that does nothing: every lora_B weight is still zero.",
            "It was built from a saved config, and the saved weights were never read.",
        )
        fix = "Load it with PeftModel.from_pretrained(base, folder). get_peft_model makes a new, untrained adapter."
    at = "generate" if load.at_generate else ""
    return Fault("warning", message, fix, load.step, load.measurements() | {"lost": 0}, at=at)


def _lost(load: Load) -> int:
    """How many weights the file was meant to fill, and did not."""
    values = load.values
    if values is None:
        return _lost_by_name(load)
    # A Trainer's checkpoint is of this very model. Any other file may be of a part of it.
    absent = values.absent if load.loader in _OF_TRAINER else 0
    return _lost_by_name(load) or values.different + values.renamed + absent


def _lost_by_name(load: Load) -> int:
    if load.loader == "state_dict":
        # Loading a part of a file on purpose is common, so only a file that is mostly misnamed counts.
        return load.misnamed if load.offered and load.misnamed >= MOST * load.offered else 0
    mostly_missing = load.tensors is not None and load.missing > MOST * load.tensors
    if load.loader == "adapter":
        return load.missing if load.unexpected or mostly_missing else 0
    return load.misnamed or (load.missing if mostly_missing and load.unexpected > MOST * load.missing else 0)


def _makes_up_for(later: Load, failed: Load) -> bool:
    same_model = failed.model is not None and (later.rank, later.model) == (failed.rank, failed.model)
    filled_some = later.offered is None or later.offered > later.unexpected
    return same_model and filled_some and not _lost(later) and not later.inert


def _message(found: Load, lost: int, expected: int) -> str:
    count = f"{lost:,} of {expected:,} {'adapter ' * _is_of_an_adapter(found)}weights"
    if found.loader in _WHEN:
        first = f"{_WHEN[found.loader]}{count} do not have the checkpoint's values."
    elif _has_other_values(found):
        first = f"{count} do not have the file's values after the load."
    else:
        first = f"{count} were not loaded, and keep the values that they had before."
    if _has_other_values(found):
        return lines(first, f"One is {found.in_model}, although the file has that name.")
    return lines(
        first,
        f"The model has {found.in_model}",
        f"The file has {found.in_file}" if found.in_file else "The file has nothing in its place.",
    )


def _has_other_values(found: Load) -> bool:
    return bool(found.values and found.values.different and not found.misnamed)


def _fix(found: Load) -> str:
    in_model, in_file = found.in_model or "", found.in_file or ""
    if found.loader in _OF_TRAINER and not in_file:
        return "The checkpoint lacks these trained weights. With an adapter, list their modules in modules_to_save."
    if found.loader == "resume":
        return "Load the model from the checkpoint's folder with from_pretrained, and then resume from it as well."
    if found.loader == "best-checkpoint":
        return "After train(), load the model anew with from_pretrained(trainer.state.best_model_checkpoint)."
    if found.loader == "plain-resume":
        return "Load the checkpoint's weights, with strict=True, into the model that the optimizer trains."
    if _has_other_values(found):
        return (
            "Copy these tensors from the file after the load, and see whether _init_weights overwrites them."
        )
    if in_model.startswith(_WRAPPED_TWICE):
        return "Give PeftModel.from_pretrained the plain base model: do not call get_peft_model on it first."
    if in_file.startswith(_WRAPPED_TWICE):
        return "The saved model was wrapped twice. Wrap it once, or take one base_model.model. off each key."
    if found.loader == "adapter":
        return (
            "Load the base model with the class that the adapter was trained on, and wrap it in nothing. "
            "If you do that already, the library renames the keys: `trainwreck pairs --model NAME` tests that."
        )
    if ".base_layer." in in_file:
        return "The model was saved with its adapter inside. Save the PeftModel, or call merge_and_unload() first."
    if "lora_" in in_model:
        return "Load an adapter with PeftModel.from_pretrained or set_peft_model_state_dict."
    if found.loader == "state_dict" and not found.misnamed:
        return "Rename the keys. If save_pretrained wrote the file, load it with from_pretrained, which does that."
    if found.loader == "pretrained":
        return "Save from the unwrapped model, or rename the keys in the file: save_pretrained undoes a key_mapping."
    return (
        "Save from the unwrapped model, or rename the keys to match. Load with strict=True to be told of it."
    )
