"""**What it checks.** A model that is taught to write text is also taught to stop: some target is EOS, or a special
token that ends its row. Rows that truncation may have cut short prove nothing, and neither does plain text in
blocks of one length.

**Why it hurts.** Every other target lowers the probability of EOS. The loss falls as usual, and the tuned model
writes on until its length limit.

**Known false alarms.** A model that is stopped by a string of ordinary text, such as `###`, or that only scores
text and never generates. Rows with a single target, and blocks of plain text whose EOS is masked, get a note.

**Fix.** End every row with EOS. If the pad token is EOS, give the tokenizer a pad token of its own, or mask the
labels by `attention_mask` and not by id.
"""

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, Severity, detector, lines
from trainwreck.detectors.evidence import summed
from trainwreck.detectors.label_counts import NAME_THE_TOKENIZER, target_events
from trainwreck.detectors.wording import counted
from trainwreck.run.measurements.data import Labels
from trainwreck.run.records.progress import End
from trainwreck.run.records.settings import Settings

MIN_WHOLE_ROWS = 4
MIN_WHOLE_SHARE = 0.25
MIN_CUT_ROWS = 8
MIN_CUT_ROWS_SO_FAR = 32  # what is printed during a run stands, and the next rows may end by themselves

_OWN_PAD = "Give the tokenizer its own pad token, or mask the labels by attention_mask."
_APPEND = "Append tokenizer.eos_token to every row. Most tokenizers do not add it, even with add_special_tokens=True."


@detector(Settings, End, Labels, at="trainer, loader, forward")
def check(run: RunView) -> Fault | None:
    events = [event for event in target_events(run) if event.generative]
    if not events:
        raise NotApplicable("The model is not taught to write text.")
    seen = summed(events)
    if not seen.has_stop:
        raise NotChecked("No tokenizer with an end-of-sequence token was seen.", NAME_THE_TOKENIZER)
    if seen.stop_targets:
        return None

    rows = seen.taught_rows
    lengths = [length for event in events for length in event.lengths]
    longest = max(lengths, default=0)
    shorter = sum(length < longest for length in lengths)
    whole = max(shorter, seen.ends_in_masked_eos)
    separate_rows = whole >= max(MIN_WHOLE_ROWS, MIN_WHOLE_SHARE * len(lengths))
    fewest = MIN_CUT_ROWS_SO_FAR if run.ranks[0].ending.how == "running" else MIN_CUT_ROWS
    cut_answers = not separate_rows and seen.prompted == rows >= fewest
    masked = seen.masked_eos > (rows / 2 if separate_rows else 0)
    if not (separate_rows or cut_answers or masked):
        raise NotChecked(
            "Too few rows are known to be whole: those of the greatest length may have been cut.",
            "Raise the length limit, so that some rows end by themselves.",
        )

    eos = run.settings.get("eos_token_id")
    shared = eos == run.settings.get("pad_token_id")
    shared_line = f"The pad token and the EOS token are both id {eos}"
    if masked:
        reason, what = "masked", "every end-of-sequence token is masked"
        why = f"{shared_line}, and the collator masks all padding." if shared else None
        fix = _OWN_PAD if shared else f"Keep the label of the EOS token (id {eos}) where you mask with -100."
    elif cut_answers:
        reason, what = "truncated", "none holds an end-of-sequence token"
        why = f"They fill the length limit of {longest:,} tokens, so truncation may have cut it off."
        fix = "Raise the length limit, and see that every row ends in tokenizer.eos_token."
    else:
        reason, what = "missing", f"none ends in the end-of-sequence token (id {eos})"
        why = f"{shared_line}, so a mask made from that id would hide it." if shared else None
        fix = f"{_APPEND} {_OWN_PAD}" if shared else _APPEND
    severity: Severity = "error" if separate_rows else "warning" if cut_answers else "note"
    if seen.one_target == rows:
        severity = "note"
    message = lines(
        f"None of the {counted(rows, 'training sample')} checked teaches the model to stop: {what}.", why
    )
    evidence = {"reason": reason, "samples": rows, "eos_token_id": eos, "pad_is_eos": shared}
    return Fault(severity, message, fix, seen.step, evidence)
