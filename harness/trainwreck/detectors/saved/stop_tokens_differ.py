"""**What it checks.** `generate` stops on the token that ends the model's texts: the chat template's end-of-turn
token, or else the tokenizer's EOS token. The stop ids are those of generation_config.json, or else of config.json.

**Why it hurts.** The model ends its answer, `generate` goes on, and the model writes the next turn itself.

**Known false alarms.** A base model may ship a chat template that it was never trained on. So a template's token
gets only a note, unless it is also the tokenizer's EOS token, or a Trainer's files lie beside the model.

**Fix.** Add the token's id to `eos_token_id` in generation_config.json.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector
from trainwreck.detectors.saved.evidence import model_of, tokenizer_of
from trainwreck.run.saved.facts import SavedModel


@detector(SavedModel, family="tokenizer")
def check(run: RunView) -> Fault | None:
    model = model_of(run)
    if not model.generates or model.stop_ids is None:
        raise NotApplicable("No config of a model that generates text names its stop tokens.")
    tokenizer = tokenizer_of(run)
    eos = tokenizer.roles.get("eos_token")
    turn_ends = [one for one in tokenizer.added if one.in_template and one.ends_a_turn]
    if not (endings := turn_ends or ([eos] if eos else [])):
        raise NotApplicable("The tokenizer names no end-of-sequence token.")
    if any(one.id in model.stop_ids for one in endings):
        return None
    token = endings[0]
    source = "The chat template ends a turn with" if turn_ends else "The tokenizer's EOS token is"
    is_used = model.was_trained_here or (eos is not None and eos.id == token.id and eos.in_template)
    return Fault(
        "warning" if is_used else "note",
        f"{source} {token.text} (id {token.id}), but generate stops only on {model.stop_ids}.",
        f"If the model was trained to end with it, "
        f'set "eos_token_id": {[token.id, *model.stop_ids]} in generation_config.json.',
        evidence={"token": token.id, "stop_ids": model.stop_ids},
        setting="eos_token_id",
    )
