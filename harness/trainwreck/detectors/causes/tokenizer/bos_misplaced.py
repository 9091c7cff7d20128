"""**What it checks.** Rows start as a served prompt does: with one BOS token where the tokenizer adds one, and
never with two. For an encoder, the same holds for its `[CLS]`.

**Why it hurts.** With two, the model is trained on a context that it will not be served, and to follow BOS with
BOS. With none, a model that was pretrained to lean on BOS has a needlessly high loss.

**Known false alarms.** A serving stack that doubles BOS in the same way. A missing BOS only gets a note, because
plain text in blocks lacks it by design, and many models do not mind.

**Fix.** A chat template writes BOS itself, so tokenize its text with `add_special_tokens=False`.
"""

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.evidence import summed
from trainwreck.detectors.label_counts import input_events, require_tokenizer
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.data import Labels
from trainwreck.run.records.settings import Settings

MIN_ROWS = 2
DOUBLED_SHARE = 0.1
DOUBLED_SHARE_IF_SHARED = 0.75  # where BOS is also the pad token or EOS, some rows start with two by chance


@detector(Settings, Labels, at="tokenizer, trainer, loader")
def check(run: RunView) -> Fault | None:
    events = input_events(run)
    seen = summed(events)
    rows, doubled, with_bos = seen.rows, seen.double_bos, seen.with_bos
    require_tokenizer(run)
    bos = run.settings.get("bos_token_id")
    shared = bos is not None and bos in (run.settings.get("pad_token_id"), run.settings.get("eos_token_id"))
    if doubled >= max(MIN_ROWS, rows * (DOUBLED_SHARE_IF_SHARED if shared else DOUBLED_SHARE)):
        message = lines(
            f"{doubled:,} of the {counted(rows, 'row')} checked start with two BOS tokens.",
            "The text already holds one, as a chat template's does, and the tokenizer adds another.",
        )
        fix = "Tokenize rendered text with add_special_tokens=False, or give the trainer the messages themselves."
        step = next(event.step for event in events if event.double_bos)
        evidence = {"reason": "doubled", "rows": rows, "doubled": doubled}
        return Fault("warning", message, fix, step, evidence, setting="add_special_tokens")
    if seen.adds_bos and seen.causal and rows >= MIN_ROWS and 2 * with_bos < rows:
        message = f"Only {with_bos:,} of the {counted(rows, 'row')} checked start with the BOS that the tokenizer adds."
        fix = "If the model's prompts will start with BOS, start each row with it, and pack whole rows."
        evidence = {"reason": "missing", "rows": rows, "with_bos": with_bos}
        return Fault("note", message, fix, seen.step, evidence)
    return None
