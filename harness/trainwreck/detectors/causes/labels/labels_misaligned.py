"""**What it checks.** A model that writes text is scored at each position against the next token of its input. The
targets are read from the loss itself, so a shift in the script, in the model and in a loss function all count.

**Why it hurts.** Shifted twice, the model learns the token after next, and its text skips words. Not shifted, it
learns to copy its input, and the loss falls to nothing. With labels from another text, as when a question and
its answer are tokenized apart, a causal model never reads the answer that it is to continue.

**Known false alarms.** A lone head that predicts further ahead on purpose, and a causal model that is trained to
tag or to rewrite its input position by position.

**Fix.** Give a model of transformers `labels` equal to `input_ids`: it shifts them itself. In a loss of your
own, shift once: `logits[:, :-1]` against `input_ids[:, 1:]`.
"""

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.label_counts import target_events
from trainwreck.detectors.leaks import leaks, probes_of
from trainwreck.run.measurements.data import Labels
from trainwreck.run.measurements.probes import AttentionLeak
from trainwreck.run.records.settings import Settings

MIN_COMPARED = 8
AGREEING_SHARE = 0.9
UNRELATED_SHARE = 0.3
MOSTLY = 0.5

_SMOOTHING = "label_smoothing_factor"
_WHAT = {
    "later": "The labels are shifted twice: the model is trained to predict the token after next.",
    "same": "The labels are not shifted: the model is trained to repeat the token that it was just given.",
    "unrelated": "The labels are not the input's own tokens, so the model never reads the text that it must write.",
}
_FIXES = {
    "later": "Pass labels equal to input_ids to a model that shifts them itself, and shift only once in your own loss.",
    "same": "Shift once in your loss: compare logits[:, :-1] with input_ids[:, 1:].",
    "unrelated": "Join prompt and answer in input_ids, copy that to labels, and set the prompt's labels to -100.",
}
_DECODER_FIX = (
    "Pass the labels unshifted and leave out decoder_input_ids: the model builds them from the labels."
)


@detector(Settings, Labels, AttentionLeak, at="trainer, loss, forward", replaced="forward|loss")
def check(run: RunView) -> Fault | None:
    events = [event for event in target_events(run) if event.compared >= MIN_COMPARED]
    if not events:
        raise NotChecked(
            f"It needs {MIN_COMPARED} targets in one step whose tokens are not masked in the inputs.",
            "Use a larger batch or longer rows.",
        )
    # A model that reads both ways, such as an autoencoder, may well be asked for its own input.
    reads_left_only = any(not leaks(probe) for probe in probes_of(run, "future"))
    for event in events:
        if reason := _reason(event, reads_left_only):
            return _fault(run, event, reason)
    if not any(event.generative for event in events):
        raise NotApplicable("The model is not taught to write text.")
    return None


def _reason(counts: Labels, reads_left_only: bool) -> str | None:
    enough, writes = AGREEING_SHARE * counts.compared, counts.causal or counts.to_decoder
    # The last target of a row has no token after next to equal, which tells in short rows.
    if counts.later >= MOSTLY * counts.compared and counts.compared - counts.next >= enough:
        return "later"
    if counts.same >= enough and (writes or reads_left_only):
        return "same"
    return "unrelated" if counts.causal and counts.next < UNRELATED_SHARE * counts.compared else None


def _fault(run: RunView, event: Labels, reason: str) -> Fault:
    message = lines(
        _WHAT[reason], f"{event.next:,} of the {event.compared:,} targets checked are the next token."
    )
    fix, setting = _DECODER_FIX if event.to_decoder else _FIXES[reason], None
    if reason == "later" and event.library_model:
        fix += " If you already do, the model's own loss is at fault: compute one from the logits."
    if reason == "same" and run.settings.get(_SMOOTHING) and not run.settings.get("encoder_decoder"):
        message += f"\nWith {_SMOOTHING}, Trainer computes the loss itself, and shifts only for classes that it knows."
        fix = f"Set {_SMOOTHING}=0, and smooth in a compute_loss_func that shifts the labels."
        setting = _SMOOTHING
    counts = {name: getattr(event, name) for name in ("compared", "same", "next", "later")}
    evidence = {"reason": reason, **counts}
    return Fault("error", message, fix, event.step, evidence, rank=event.rank, setting=setting)
