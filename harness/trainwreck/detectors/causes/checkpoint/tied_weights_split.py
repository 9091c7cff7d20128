"""**What it checks.** Weights that a model ties stay one tensor. Embeddings that the config ties, and that are trained
as two copies, get a note. It is an error once `load_state_dict` loads two different tensors into one.

**Why it hurts.** peft's `modules_to_save` copies `embed_tokens` and `lm_head` apart. Whatever ties them again keeps
one and drops the other, so the exported model is worse than the one that was trained.

**Known false alarms.** None known.

**Fix.** Pass `ensure_weight_tying=True` to `LoraConfig`, or set `tie_word_embeddings=False` on the model that
receives the weights.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.run.measurements.model import StateLoaded, Ties


@detector(Ties, StateLoaded, needs_step=False, at="adapter, load, model", warned="tie_word_embeddings")
def check(run: RunView) -> Fault | None:
    ties, loads = run.events_of(Ties), run.events_of(StateLoaded)
    if not ties and not loads:
        raise NotApplicable("No tied embeddings were seen, and no state dict was loaded after training.")
    split = next((event for event in ties if event.split), None)
    lost = next((event for event in loads if event.conflicting), None)
    apart = (
        "The config ties the input and output embeddings, and they were trained as two copies."
        if split
        else None
    )
    by_peft = split is not None and any("modules_to_save" in name for name in split.split)
    fix = "Set tie_word_embeddings=False on the model that is saved or loaded, or keep the two tied in training."
    fix = f"Pass ensure_weight_tying=True to LoraConfig. Or: s{fix[1:]}" if by_peft else fix
    setting = "ensure_weight_tying" if by_peft else "tie_word_embeddings"
    if lost:
        names = lost.conflicting
        message = lines(
            apart,
            f"load_state_dict got different values for {' and '.join(names)}, which are one tensor in that model.",
            f"It kept those of {names[-1]}, and the others are lost.",
        )
        return Fault("error", message, fix, (split or lost).step, {"names": names}, setting=setting)
    if split:
        message = lines(apart, "Loading them into a model that ties them again would lose one.")
        return Fault("note", message, fix, split.step, {"names": split.split}, setting=setting)
    return None
