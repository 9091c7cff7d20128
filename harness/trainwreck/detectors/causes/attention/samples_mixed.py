"""**What it checks.** A sample's output does not depend on the other samples of its batch. The recorder runs two
samples in eval mode, replaces one, and measures how far the other moves, against a repeat with nothing changed. It also
looks for a layer with `batch_first=False` whose first axis grows with the batch.

**Why it hurts.** A recurrent or attention layer that is left at `batch_first=False` takes the batch for the sequence.
It then mixes samples, and never reads along the text. A head on the `[CLS]` token then gives every text the same
output. A `view` in place of a `permute`, or a softmax over the wrong axis, mixes samples too.

**Known false alarms.** A model that attends across its batch on purpose. Mixtures of experts and 8-bit layers are not
judged.

**Fix.** Pass `batch_first=True`, and check the `dim` of each softmax and mean, and the axes of each `view`.
"""

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.wording import some_of
from trainwreck.run.measurements.model import SampleProbe
from trainwreck.run.records.settings import Settings

MIN_SHARE = 1e-3
NOISE_FACTOR = 20


@detector(Settings, SampleProbe, at="forward", replaced="forward|attention")
def check(run: RunView) -> Fault | None:
    probes = [one for one in run.events_of(SampleProbe) if one.neighbour is not None or one.outputs_alike]
    if not probes or run.settings.get("adversarial"):  # a discriminator may look at its whole batch
        raise NotApplicable("No batch of three samples or more, with an output for each, was run again.")
    probe = probes[0]
    is_mixed = (probe.neighbour or 0) > max(MIN_SHARE, NOISE_FACTOR * probe.repeat)
    if not is_mixed and not (probe.outputs_alike and probe.sequence_first):
        if (probe.neighbour or 0) > MIN_SHARE:
            raise NotChecked(
                "The model's output changes from call to call, even in eval mode, and that would hide it.",
                "Switch its randomness off in eval mode.",
            )
        return None
    message = "The model gives different samples the very same output."
    if is_mixed:
        message = lines(
            "A sample's output depends on the other samples of its batch, even in eval mode.",
            f"Replacing another sample changed it by {probe.neighbour:.1%} of the change in that sample's own output.",
        )
    evidence = {"moved": probe.neighbour, "noise": probe.repeat, "modules": probe.sequence_first}
    if probe.sequence_first:
        message += (
            f"\n{some_of(probe.sequence_first)} has batch_first=False, and so takes the batch axis for time."
        )
        fix = "Build it with batch_first=True."
        return Fault("error", message, fix, probe.step, evidence, setting="batch_first")
    fix = "Look for a softmax, mean or normalization over dim 0, and for a view or reshape that should be a permute."
    return Fault("warning", message, fix, probe.step, evidence)
