"""**What it checks.** After `save_pretrained`, which `Trainer.save_model` and checkpoints call, the safetensors
file holds the trained weights. The recorder reads back the start of up to 16 trainable tensors and compares
them with the model's. It also looks for tensors that were left out, or saved empty, or under names that
no loader will match: those of a base model with its adapter still inside, of an adapter that was wrapped twice,
or of a compiled model.

**Why it hurts.** A stale or ungathered `state_dict` gives a file that loads, and a model that is untrained.
When this check passes, saving is cleared as the reason for a model that is bad after it is reloaded.

**Known false alarms.** Saving other weights on purpose, such as a moving average, through `state_dict=`.
`torch.save` is not checked, since that would mean unpickling the file.

**Fix.** Save the unwrapped model itself. Under ZeRO-3 or FSDP, gather the weights on all ranks first, as
`Trainer.save_model` and `accelerator.get_state_dict` do. With an adapter, save the `PeftModel`, or merge it first.
"""

from trainwreck.detectors.base import Fault, NotChecked, RunView, detector
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.weights import Save


@detector(Save, at="save", replaced="state_dict|save")
def check(run: RunView) -> Fault | None:
    saves = run.require(Save, "No save_pretrained of the trained model was seen.")
    for save in saves:
        fix = "Save the unwrapped model's own weights, gathered from all ranks if they are sharded."
        if save.misnamed:
            what = f"tensors have names such as {save.misnamed[0]}, which a plain model will not load"
            fix = "Save the model unwrapped, or as a PeftModel that is wrapped once, or after merge_and_unload()."
        elif save.different:
            what = f"{len(save.different)} of {counted(save.compared, 'tensor')} checked differ from the "
            what += f"trained ones, such as {save.different[0]}"
        elif save.empty:
            what = f"tensors such as {save.empty[0]} are empty"
        elif not save.stored:
            what = "there is no tensor at all"
        elif save.lacking:
            what = f"trainable tensors such as {save.lacking[0]} are missing"
            fix = "Freeze them before training if they are meant to stay as they are, or else save them too."
        else:
            continue
        return Fault(
            "error",
            f"In the file saved after step {save.step:,}, {what}.",
            fix,
            save.step,
            save.measurements(),
            rank=save.rank,
        )
    if not any(save.compared for save in saves):
        raise NotChecked(
            "No saved tensor could be compared with a trained one: they are sharded, saved under other names, "
            "or not in safetensors.",
            "Load the saved model, and compare its outputs with the trained model's.",
        )
    return None
