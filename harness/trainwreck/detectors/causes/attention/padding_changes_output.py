"""**What it checks.** A model that gives one output for each text gives the same with and without the padding that its
`attention_mask` hides. The recorder runs the shortest text of a batch both ways, in float32.

**Why it hurts.** The prediction then depends on the longest text in the batch, and differs again when a text is
served alone. The usual causes are a mean over all positions, the last position of a right-padded text, and a
`config.pad_token_id` that is not the tokenizer's.

**Known false alarms.** A convolution or a bidirectional recurrent layer that is left to see the padding, and is
always served at one length.

**Fix.** Pool over the unmasked positions only. For a classifier of transformers, set `model.config.pad_token_id =
tokenizer.pad_token_id`.
"""

from trainwreck.detectors.base import Fault, NotApplicable, RunView, detector, lines
from trainwreck.run.measurements.model import SampleProbe

MIN_SHARE = 0.25  # of the distance between two texts' outputs
MIN_SHARE_OF_OUTPUT = 0.02
NOISE_FACTOR = 20


@detector(SampleProbe, parts=("padding-probe",), at="forward", replaced="forward|attention|mask")
def check(run: RunView) -> Fault | None:
    probes = [probe for probe in run.events_of(SampleProbe) if probe.padding is not None]
    if not probes:
        raise NotApplicable("No padded batch with one output for each text was run again.")
    probe, moved = probes[0], probes[0].padding or 0
    is_clear = moved > max(MIN_SHARE, NOISE_FACTOR * max(probe.alone or 0, probe.repeat))
    if not is_clear or (probe.padding_of_output or 0) < MIN_SHARE_OF_OUTPUT:
        return None
    message = lines(
        "A text's output depends on its padding, although the attention mask hides it.",
        f"Removing the padding changed it by {moved:.1f} times the difference between two texts' outputs.",
    )
    fix = (
        "Pool over the unmasked positions only, and make model.config.pad_token_id equal to the tokenizer's."
    )
    return Fault("warning", message, fix, probe.step, {"moved": moved, "noise": probe.alone})
