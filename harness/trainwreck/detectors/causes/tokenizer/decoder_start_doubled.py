"""**What it checks.** The labels of an encoder-decoder do not begin with its `decoder_start_token_id`.

**Why it hurts.** The model puts that token before the labels itself, so it is trained on a doubled start. Whisper's
`generate` supplies the start once, followed by the language and the task, and so meets a prefix that training never
had.

**Known false alarms.** A model that writes its whole reply itself learns to repeat the token, at little cost. That is
a note, unless the model is fed audio.

**Fix.** In the collator, cut the first label off where it equals `model.config.decoder_start_token_id`.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.detectors.evidence import summed
from trainwreck.detectors.label_counts import target_events
from trainwreck.run.measurements.data import Labels
from trainwreck.run.records.progress import KeptBatch
from trainwreck.run.records.settings import Settings

SHARE = 0.9


@detector(Settings, Labels, KeptBatch, at="trainer, loader, forward")
def check(run: RunView) -> Fault | None:
    events = [event for event in target_events(run) if event.to_decoder]
    if not events:
        raise NotApplicable("The model is no encoder-decoder.")
    seen = summed(events)
    if not seen.doubled_start or seen.doubled_start < SHARE * seen.taught_rows:
        return None
    inputs = {name for sample in run.batches.samples(seen.step) for name in sample.other_inputs}
    message = lines(
        "The labels begin with the decoder's start token, which the model also puts before them.",
        "So it is trained on a doubled start, which generate does not use.",
    )
    fix = "In the collator, cut off the first label where it equals model.config.decoder_start_token_id."
    return Fault(
        "warning" if "input_features" in inputs else "note",
        message,
        fix,
        seen.step,
        {"rows": seen.doubled_start},
    )
