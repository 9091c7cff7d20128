"""**What it checks.** Padding does not count in the loss. Padding is what the attention mask hides, and any run of
the pad token at either end of a row. Where the pad token is EOS, the first one after the text is its ending.

**Why it hurts.** Padding is learned within a few steps. The logged loss then falls with the share of padding,
whatever the model makes of the text, and each real token has less weight in the gradient.

**Known false alarms.** A model that must write a fixed number of tokens, and is meant to fill them with the pad
token. A small share of padding gets a note.

**Fix.** Set the labels to -100 wherever `attention_mask` is 0, in an encoder-decoder's targets too.
"""

from trainwreck.detectors.base import Fault, RunView, Severity, detector, lines
from trainwreck.detectors.label_counts import target_events
from trainwreck.run.measurements.data import Labels
from trainwreck.run.records.settings import Settings

MIN_TARGETS = 8
NOTE_SHARE, WARNING_SHARE, ERROR_SHARE = 0.01, 0.05, 0.5


@detector(Settings, Labels, at="trainer, loader, loss, forward")
def check(run: RunView) -> Fault | None:
    events = target_events(run)
    padding, targets = sum(event.padding_targets for event in events), sum(event.targets for event in events)
    share = padding / targets
    if padding < MIN_TARGETS or share < NOTE_SHARE:
        return None
    first = next(event for event in events if event.padding_targets)
    severity: Severity = "error" if share >= ERROR_SHARE else "warning" if share >= WARNING_SHARE else "note"
    message = lines(
        f"{share:.0%} of the targets in the loss are padding: {padding:,} of the {targets:,} checked.",
        "The attention mask does not keep a position out of the loss. Only a label of -100 does.",
    )
    fix = (
        "Replace the pad token in the labels with -100, or let DataCollatorForSeq2Seq pad them."
        if first.to_decoder
        else "Mask the labels: labels = labels.masked_fill(attention_mask == 0, -100)."
    )
    evidence = {"share": share, "padding_targets": padding, "targets": targets}
    return Fault(severity, message, fix, first.step, evidence)
