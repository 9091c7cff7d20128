"""**What it checks.** The saved embeddings have as many rows as the config's `vocab_size`, and a row for every token
of the tokenizer. Spare rows are normal.

**Why it hurts.** With another `vocab_size` the model does not load. A token with no row raises an index error, or a
device-side assert on a GPU, as soon as a text holds it.

**Known false alarms.** A special token that no text uses gets only a note.

**Fix.** Call `model.resize_token_embeddings(len(tokenizer))` after adding tokens, and save the model and the
tokenizer together.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.saved.evidence import model_of, tensors_of, tokenizer_of
from trainwreck.detectors.wording import some_of
from trainwreck.run.saved.facts import EMBEDDING, SavedModel

_FIX = "Call model.resize_token_embeddings(len(tokenizer)) after adding tokens, and save both together."


@detector(SavedModel, family="tokenizer")
def check(run: RunView) -> Fault | None:
    model = model_of(run)
    embeddings = [one for one in tensors_of(run) if EMBEDDING.search(one.name) and len(one.shape) == 2]
    if len(sizes := {one.shape[0] for one in embeddings}) != 1:
        raise NotApplicable("It needs token embeddings of one size.")
    name, rows = embeddings[0].name, sizes.pop()
    if model.is_transformers and model.vocab_size and rows != model.vocab_size:
        message = f"config.json has vocab_size={model.vocab_size:,}, but {name} has {rows:,} rows."
        fix = f'Set "vocab_size": {rows} in config.json.'
        return Fault(
            "error",
            message,
            fix,
            evidence={"rows": rows, "vocab_size": model.vocab_size},
            setting="vocab_size",
        )
    if model.tokenizer is None and not model.unread_tokenizer:
        return None
    if (tokenizer := tokenizer_of(run)).size <= rows:
        return None
    beyond = {one.id: one for one in (*tokenizer.added, *tokenizer.roles.values()) if one.id >= rows}
    roles = {one.id for one in tokenizer.roles.values()}
    used = [one for one in beyond.values() if one.in_template or one.id in roles or not one.special]
    message = lines(
        f"The tokenizer has {tokenizer.size:,} tokens, but {name} has only {rows:,} rows.",
        f"There is no embedding for {some_of([one.text for one in used or beyond.values()])}."
        if beyond
        else None,
    )
    is_harmless = not used and len(beyond) == tokenizer.size - rows
    evidence = {"rows": rows, "tokens": tokenizer.size}
    return Fault("note" if is_harmless else "warning", message, _FIX, evidence=evidence)
